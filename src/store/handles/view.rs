use std::ops::Deref;
use std::sync::Arc;

use rkyv::Archived;

use crate::error::error;
use crate::plan::Tag;
use crate::store::attachment::{Pin, Published, Span};
use crate::store::format::Cause;
use crate::{Key, Payload, PlanView, Result, RoundView, Schema};

/// A read-only borrow of an entry, in place. Dropping the last one frees the entry.
///
/// The bytes never change while it lives: not through a cancel, expiry, the removal of the store or
/// anyone's death. In a forked child its methods give `Forked`, dropping it does nothing, and
/// references taken before the fork must not be used.
///
/// The published bytes, and each part of a plan or round, start at a multiple of
/// [`ALIGNMENT`](Self::ALIGNMENT).
///
/// ```
/// # use plancast::{ErrorKind, Keep, Key};
/// # let dir = tempfile::tempdir_in("/dev/shm")?;
/// # let store = plancast::Store::options().size(1 << 20).create(dir.path().join("store"))?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let reader = store.reader()?;
/// # let writer = store.writer()?;
/// # let key = Key::new(7, 1, 0);
/// writer.publish(key, "scan orders", Keep::claims(1), timeout)?;
/// let view = reader.wait(key, timeout)?;
///
/// writer.cancel(key, "the client went away", timeout)?;
/// assert_eq!(view.check().unwrap_err().kind(), ErrorKind::Cancelled);
/// assert_eq!(view.bytes()?, b"scan orders");
///
/// drop(view);
/// assert_eq!(store.stat()?.used_bytes, 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct View {
    key: Key,
    published: Published,
}

impl View {
    /// What the address of an entry's bytes, and of each part of a plan, is a multiple of. It is
    /// what Arrow recommends for its buffers.
    pub const ALIGNMENT: usize = 64;

    #[inline(always)]
    pub(in crate::store) fn open(key: Key, pin: Pin) -> Result<Self> {
        Ok(Self {
            key,
            published: Published::open(pin)?,
        })
    }

    #[inline]
    pub(in crate::store) fn pin(&self) -> &Pin {
        self.published.pin()
    }

    /// Another view of the same entry, which spends no claim.
    pub(crate) fn duplicate(&self) -> Result<Self> {
        self.pin().attachment().check_process()?;
        Self::open(self.key, self.pin().duplicate())
    }

    /// The key that it was published under.
    #[inline]
    pub fn key(&self) -> Key {
        self.key
    }

    /// What was published. For a plan, or a round of one, it is the plan's common section.
    ///
    /// # Errors
    /// `Damaged` if a plan's offset table is; `WrongVersion` for a plan in a newer format.
    #[inline(always)]
    pub fn bytes(&self) -> Result<&[u8]> {
        self.payload().map(Payload::bytes)
    }

    /// [`bytes`](Self::bytes) as a value that owns the view.
    ///
    /// # Errors
    /// As for [`bytes`](Self::bytes).
    pub fn into_bytes(self) -> Result<SharedBytes> {
        SharedBytes::new(self, Self::bytes)
    }

    /// [`bytes`](Self::bytes) as a checked `T`. Processes of one executable
    /// [share the check](crate::schema::ShareChecks).
    ///
    /// # Errors
    /// As for [`bytes`](Self::bytes) and [`Payload::get`].
    pub fn get<T: Schema>(&self) -> Result<&Archived<T>> {
        self.get_part::<T>(self.payload()?)
    }

    /// As [`get`](Self::get), for any part of the plan.
    pub(crate) fn get_part<'a, T: Schema>(&'a self, part: Payload<'a>) -> Result<&'a Archived<T>> {
        self.published.get::<T>(part)
    }

    /// [`bytes`](Self::bytes) together with their type.
    ///
    /// # Errors
    /// As for [`bytes`](Self::bytes).
    #[inline(always)]
    pub fn payload(&self) -> Result<Payload<'_>> {
        let payload = self.published.payload()?;
        match payload.tag {
            Tag::PLAN | Tag::ROUND => self.common(),
            _ => Ok(payload),
        }
    }

    /// All of the entry's bytes, whatever they hold.
    #[cfg(feature = "dispatch")]
    pub(in crate::store) fn whole(&self) -> Result<&[u8]> {
        Ok(self.published.payload()?.bytes)
    }

    #[inline(never)]
    fn common(&self) -> Result<Payload<'_>> {
        self.plan()?.common()
    }

    /// The plan, if one was published or dispatched.
    ///
    /// # Errors
    /// `WrongType` otherwise.
    #[inline]
    pub fn plan(&self) -> Result<PlanView<'_>> {
        self.published
            .plan()
            .unwrap_or_else(|| self.expect(Tag::PLAN, "a plan"))
            .map(PlanView)
    }

    /// The round, if the entry was dispatched by a coordinator.
    ///
    /// # Errors
    /// `WrongType` otherwise.
    #[inline]
    pub fn round(&self) -> Result<RoundView<'_>> {
        self.expect(Tag::ROUND, "a dispatched round").map(RoundView)
    }

    #[inline]
    fn expect(&self, tag: Tag, what: &str) -> Result<&[u8]> {
        let payload = self.published.payload()?;
        if payload.tag != tag {
            return Err(error!(
                WrongType,
                "{} is not {what}; read it as bytes or a value", self.key
            ));
        }
        Ok(payload.bytes)
    }

    /// Says, with one atomic load, whether the work should go on.
    ///
    /// # Errors
    /// `Cancelled`, `Failed` or `Finished` if the key has been ended since the view was taken, and
    /// `WriterDied` if it was leased.
    #[inline]
    pub fn check(&self) -> Result<()> {
        let attachment = self.pin().attachment();
        attachment.check_process()?;

        let entries = &attachment.store.entries;
        let index = self.pin().entry().index;
        let word = entries.word(index);
        let has_ended = word.cause().is_verdict() || word.cause() == Cause::WriterDied;
        if has_ended && let Some(error) = entries.close_error(index, word, self.key) {
            return Err(error);
        }
        Ok(())
    }

    /// Says, with one atomic load, whether the entry is still kept for further readers. If not, only
    /// its views keep it in memory, so a process that has cached this one should drop it.
    ///
    /// ```
    /// # use plancast::{Keep, Key};
    /// # let dir = tempfile::tempdir_in("/dev/shm")?;
    /// # let store = plancast::Store::options().size(1 << 20).create(dir.path().join("store"))?;
    /// # let timeout = std::time::Duration::from_secs(30);
    /// # let (writer, key) = (store.writer()?, Key::new(7, 1, 0));
    /// writer.publish(key, "25 nations", Keep::lease(), timeout)?;
    /// let view = store.reader()?.wait(key, timeout)?;
    /// assert!(view.is_kept());
    ///
    /// writer.end_lease(key)?;
    /// assert!(!view.is_kept());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn is_kept(&self) -> bool {
        let attachment = self.pin().attachment();
        let word = attachment.store.entries.word(self.pin().entry().index);
        !attachment.is_inherited() && word.is_open()
    }
}

/// Bytes of an entry, in place, that keep their [`View`] for as long as they or a clone live.
///
/// They can be stored or sent to another thread, and suit `bytes::Bytes::from_owner` and through
/// that Arrow's buffers. They are [aligned](View::ALIGNMENT) as in the view.
///
/// ```
/// use plancast::{Keep, Plan, SharedBytes};
///
/// # let dir = tempfile::tempdir_in("/dev/shm")?;
/// # let store = plancast::Store::options().size(1 << 20).create(dir.path().join("store"))?;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let key = plancast::Key::new(7, 1, 0);
/// let mut plan = Plan::builder();
/// let scan = plan.stage("scan orders")?;
/// store.writer()?.publish(key, &plan.build()?, Keep::claims(1), timeout)?;
///
/// let view = store.reader()?.wait(key, timeout)?;
/// let stage = SharedBytes::new(view, |view| Ok(view.plan()?.stage(scan)?.bytes()))?;
/// std::thread::spawn(move || assert_eq!(&*stage, b"scan orders")).join().unwrap();
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Panics
/// The parent's hold does not protect a forked child, and `Deref` and `AsRef` can give no error, so
/// there they panic. [`try_as_slice`](Self::try_as_slice) does not.
#[derive(Clone, Debug)]
pub struct SharedBytes {
    view: Arc<View>,
    span: Span,
}

impl SharedBytes {
    /// The part of `view` that `pick` returns. Several parts can share one `Arc<View>`.
    ///
    /// # Errors
    /// Those of `pick`; `InvalidInput` if its bytes are not the view's; `Forked`.
    pub fn new(
        view: impl Into<Arc<View>>,
        pick: impl FnOnce(&View) -> Result<&[u8]>,
    ) -> Result<Self> {
        let view = view.into();
        view.pin().attachment().check_process()?;

        let span = match pick(&view)? {
            [] => Span::default(),
            part => view.published.span_of(part).ok_or_else(|| {
                error!(
                    InvalidInput,
                    "the bytes that were picked are no part of {}", view.key
                )
            })?,
        };
        Ok(Self { view, span })
    }

    /// The bytes.
    ///
    /// # Errors
    /// `Forked` in a child process.
    pub fn try_as_slice(&self) -> Result<&[u8]> {
        self.view.published.span(&self.span)
    }

    /// The view that they are a part of.
    pub fn view(&self) -> &Arc<View> {
        &self.view
    }
}

impl Deref for SharedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let bytes = self.try_as_slice();
        bytes.expect("shared bytes cannot be read in a forked child")
    }
}

impl AsRef<[u8]> for SharedBytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
