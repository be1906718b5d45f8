//! Names a function so that other processes can tell whether they have the very same one.
//!
//! A linker gives each program a build id, which is a hash of its contents; see
//! `--build-id` in `ld(1)`. That and an offset into the file's image identify machine code exactly.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

const NT_GNU_BUILD_ID: u32 = 3;
/// A shorter id could be shared by chance.
const MIN_ID_BYTES: usize = 8;

/// Equal in two processes only if they run the same code there: a hash of the build id, then the
/// code's offset.
pub(crate) type CodeId = [u64; 3];

/// The running executable. Naming a function with this touches none of the program's headers, each
/// page of which a worker that has just been woken would have to wait for.
#[derive(Clone, Debug)]
pub(crate) struct Program {
    id: [u64; 2],
    code: Range<usize>,
}

impl Program {
    /// `None` if it was linked with no build id.
    ///
    /// It takes no lock and keeps no state, so it works in the child of any fork. `dl_iterate_phdr`
    /// would find libraries too, but under a lock that a fork can leave held for ever.
    pub(crate) fn current() -> Option<Self> {
        let headers = program_headers();

        // The table lists itself, which tells how far the program has been moved.
        let own_header = headers.iter().find(|each| each.p_type == libc::PT_PHDR)?;
        let table_address = headers.as_ptr().addr();
        let moved_by = table_address.wrapping_sub(own_header.p_vaddr as usize);
        let segments = |kind, flags| {
            let chosen = headers
                .iter()
                .filter(move |header| header.p_type == kind && header.p_flags & flags == flags);
            chosen.map(move |header| {
                let start = moved_by.wrapping_add(header.p_vaddr as usize);
                start..start + header.p_memsz as usize
            })
        };

        let is_loaded = |notes: &Range<usize>| {
            let mut readable = segments(libc::PT_LOAD, libc::PF_R);
            readable.any(|load| load.start <= notes.start && notes.end <= load.end)
        };
        let build_id = segments(libc::PT_NOTE, 0)
            .filter(is_loaded)
            .find_map(|notes| {
                let start = std::ptr::with_exposed_provenance(notes.start);
                // SAFETY: the program's notes are mapped and constant for as long as it runs.
                find_build_id(unsafe { std::slice::from_raw_parts(start, notes.len()) })
            })?;

        Some(Self {
            id: wide_hash(build_id),
            code: segments(libc::PT_LOAD, libc::PF_X).next()?,
        })
    }

    /// `None` if the function is elsewhere, such as in a shared library.
    #[inline]
    pub(crate) fn identify(&self, function: *const ()) -> Option<CodeId> {
        if !self.code.contains(&function.addr()) {
            return None;
        }
        let offset = function.addr() - self.code.start;
        Some([self.id[0], self.id[1], offset as u64])
    }
}

/// 128 bits, which are the same in every process of one program.
#[inline]
pub(crate) fn wide_hash<T: Hash>(items: &[T]) -> [u64; 2] {
    let mut hasher = DefaultHasher::new();
    T::hash_slice(items, &mut hasher);
    let first = hasher.finish();

    hasher.write_u8(0);
    [first, hasher.finish()]
}

/// The running program's table of segments: `getauxval(3)`.
fn program_headers() -> &'static [libc::Elf64_Phdr] {
    // SAFETY: it only reads what the kernel passed to the program.
    let lookup = |kind| unsafe { libc::getauxval(kind) } as usize;
    let (address, count) = (lookup(libc::AT_PHDR), lookup(libc::AT_PHNUM));
    if address == 0 {
        return &[];
    }

    // SAFETY: that many headers are mapped there, and constant, for as long as the program runs.
    unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), count) }
}

/// A note is three words, a name and a description. The last two are padded to whole words.
fn find_build_id(mut notes: &[u8]) -> Option<&[u8]> {
    loop {
        let (words, _) = notes.split_off(..12)?.as_chunks();
        let [name_len, id_len, kind] = [0, 1, 2].map(|word| u32::from_ne_bytes(words[word]));

        let name = notes.split_off(..name_len.checked_next_multiple_of(4)? as usize)?;
        let padded_id = notes.split_off(..id_len.checked_next_multiple_of(4)? as usize)?;
        let id = &padded_id[..id_len as usize];
        if kind == NT_GNU_BUILD_ID && name == b"GNU\0" && id.len() >= MIN_ID_BYTES {
            return Some(id);
        }
    }
}

#[test]
fn the_build_id_is_found_among_other_notes_unless_it_is_short() {
    let note = |kind: u32, description: &[u8]| {
        let words = [4, description.len() as u32, kind].map(u32::to_ne_bytes);
        [words.as_flattened(), b"GNU\0", description].concat()
    };

    let notes = [note(1, &[0; 16]), note(NT_GNU_BUILD_ID, &[7; 20])].concat();
    assert_eq!(find_build_id(&notes), Some(&[7; 20][..]));
    assert_eq!(find_build_id(&notes[..notes.len() - 1]), None);
    assert_eq!(find_build_id(&note(NT_GNU_BUILD_ID, &[7; 4])), None);
}

#[test]
fn only_the_programs_own_functions_are_named() {
    let program = Program::current().unwrap();
    let first = program.identify(program_headers as *const ()).unwrap();
    let second = program.identify(find_build_id as *const ()).unwrap();
    assert_eq!(first[..2], second[..2]);
    assert_ne!(first, second);

    let on_the_stack = (&raw const first).cast();
    assert_eq!(program.identify(on_the_stack), None);
}
