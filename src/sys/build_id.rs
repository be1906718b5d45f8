//! Names a function so that other processes can tell whether they have the very same one.
//!
//! A linker gives each program or library a build id, which is a hash of its contents; see
//! `--build-id` in `ld(1)`. That and an offset into the file's image identify machine code exactly.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;

const NT_GNU_BUILD_ID: u32 = 3;
/// A shorter id could be shared by chance.
const MIN_ID_BYTES: usize = 8;

/// Equal in two processes only if they run the same code there.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub(crate) struct CodeId {
    build_id: &'static [u8],
    offset: usize,
}

/// The program or shared library that plancast is a part of.
struct Image {
    build_id: &'static [u8],
    addresses: Range<usize>,
}

/// `None` if the function is in another file than plancast, or that was linked with no build id.
pub(crate) fn identify(function: *const ()) -> Option<CodeId> {
    static IMAGE: OnceLock<Option<Image>> = OnceLock::new();

    // The search is outside the cell's lock, which a fork would leave held in the child.
    if IMAGE.get().is_none() {
        let _ = IMAGE.set(find_own_image());
    }

    let image = IMAGE.get()?.as_ref()?;
    if !image.addresses.contains(&function.addr()) {
        return None;
    }
    Some(CodeId {
        build_id: image.build_id,
        offset: function.addr() - image.addresses.start,
    })
}

fn find_own_image() -> Option<Image> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the loader lends `info` for this call, and `out` is `found` below.
        let (info, found) = unsafe { (&*info, &mut *out.cast::<Option<Image>>()) };
        // SAFETY: it comes from the loader.
        *found = unsafe { own_image(info) };
        found.is_some().into()
    }

    let mut found: Option<Image> = None;
    // SAFETY: `visit` has the signature that it expects, and `found` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}

/// `None` unless `info` describes the file that this function is in.
///
/// # Safety
/// `info` must be the loader's description of a file that is loaded.
unsafe fn own_image(info: &libc::dl_phdr_info) -> Option<Image> {
    if info.dlpi_phdr.is_null() {
        return None;
    }
    // SAFETY: the loader has mapped this many program headers there.
    let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
    let segments = |kind| {
        let of_kind = headers.iter().filter(move |header| header.p_type == kind);
        of_kind.map(|header| {
            let start = (info.dlpi_addr as usize).wrapping_add(header.p_vaddr as usize);
            start..start + header.p_memsz as usize
        })
    };

    let here = (find_own_image as *const ()).addr();
    let addresses = segments(libc::PT_LOAD).find(|segment| segment.contains(&here))?;

    let is_loaded = |notes: &Range<usize>| {
        segments(libc::PT_LOAD).any(|load| load.start <= notes.start && notes.end <= load.end)
    };
    let build_id = segments(libc::PT_NOTE)
        .filter(is_loaded)
        .find_map(|notes| {
            let start = std::ptr::with_exposed_provenance(notes.start);
            // SAFETY: the notes are mapped, constant, and unloaded only together with this code.
            find_build_id(unsafe { std::slice::from_raw_parts(start, notes.len()) })
        })?;

    Some(Image {
        build_id,
        addresses,
    })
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
