//! What only Linux has: anonymous shared memory, copies inside the kernel, and sockets with no file.

mod huge;

use std::{
    ffi::OsString,
    fs::File,
    io,
    ops::{Deref, DerefMut, Range},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::{
            ffi::{OsStrExt, OsStringExt},
            fs::FileExt,
        },
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use memmap2::{MmapMut, MmapOptions, MmapRaw};
use rustix::{
    fs::{FlockOperation, MemfdFlags, fcntl_get_seals, flock, memfd_create, sendfile},
    mm::MapFlags,
    pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

use self::huge::{Aligned, HUGE_BYTES};

/// Fresh pages are zeroed, and then filled while they are still in the cache.
const WRITE_STEP_BYTES: usize = 4 << 20;

/// A file with no name that holds one value at a time. Nothing is left of it after `kill -9`.
///
/// Its owner may write or resize it only while it [is not leased](Self::is_leased).
#[derive(Debug)]
pub struct Segment(File);

impl Segment {
    /// An empty segment in memory. It grows as it is written.
    pub fn create() -> io::Result<Self> {
        Ok(memfd_create("whimbrel", MemfdFlags::CLOEXEC)?.into())
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        for (offset, bytes) in (offset..).step_by(WRITE_STEP_BYTES).zip(bytes.chunks(WRITE_STEP_BYTES)) {
            self.expect(offset..offset + bytes.len() as u64);
            self.0.write_all_at(bytes, offset)?;
        }
        Ok(())
    }

    /// Readies a part that is about to be written, and whose bytes are lost by that.
    pub(crate) fn expect(&self, to_write: Range<u64>) {
        huge::request(&self.0, to_write);
    }

    pub fn resize(&self, size_bytes: u64) -> io::Result<()> {
        self.0.set_len(size_bytes)
    }

    pub fn file(&self) -> &File {
        &self.0
    }

    /// Lends the first `size_bytes` for reading.
    pub fn lease(&self, size_bytes: u64) -> io::Result<Lease> {
        // A lock belongs to one opening of a file, and a duplicate would share the owner's.
        let file = File::open(format!("/proc/self/fd/{}", self.0.as_raw_fd()))?;
        flock(&file, FlockOperation::LockShared)?;
        Ok(Lease { file, size_bytes })
    }

    /// Whether any process still has a lease, or a mapping made from one.
    pub fn is_leased(&self) -> bool {
        flock(&self.0, FlockOperation::NonBlockingLockExclusive)
            .and_then(|()| flock(&self.0, FlockOperation::Unlock))
            .is_err()
    }
}

impl From<OwnedFd> for Segment {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor.into())
    }
}

/// A file on disk serves too, if it is open for reading and writing.
impl From<File> for Segment {
    fn from(file: File) -> Self {
        Self(file)
    }
}

impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A read-only claim on a value in a segment. The value stays as it is until every copy of the
/// lease, and every mapping made from one, is gone.
#[derive(Debug)]
pub struct Lease {
    file: File,
    size_bytes: u64,
}

impl Lease {
    /// A lease whose descriptor came over a socket.
    pub fn received(descriptor: OwnedFd, size_bytes: u64) -> io::Result<Self> {
        let file = File::from(descriptor);
        if file.metadata()?.len() < size_bytes {
            return Err(io::Error::other("a segment is shorter than the value that it should hold"));
        }
        Ok(Self { file, size_bytes })
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { file: self.file.try_clone()?, size_bytes: self.size_bytes })
    }

    /// Maps the value privately. The mapping needs no descriptor, and keeps the claim by itself.
    pub fn map(&self) -> io::Result<Mapping> {
        if self.size_bytes >= HUGE_BYTES {
            return Ok(Mapping(Pages::Aligned(Aligned::map(
                &self.file,
                0..self.size_bytes,
                MapFlags::PRIVATE,
            )?)));
        }
        let mut options = MmapOptions::new();
        // SAFETY: the file is at least this long, and its owner neither writes nor shrinks it while
        // the lease's lock is held, which the kernel does for as long as the mapping lasts.
        let memory = unsafe { options.len(self.size_bytes as usize).no_reserve_swap().map_copy(&self.file) }?;
        Ok(Mapping(Pages::Plain(memory)))
    }
}

impl AsFd for Lease {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl From<Lease> for OwnedFd {
    fn from(lease: Lease) -> Self {
        lease.file.into()
    }
}

/// A value in page-aligned memory. Writes are seen by nobody else.
#[derive(Debug)]
pub struct Mapping(Pages);

#[derive(Debug)]
enum Pages {
    Plain(MmapMut),
    /// Of a leased segment.
    Aligned(Aligned),
}

impl Mapping {
    /// Zeroes, to receive a value into.
    pub fn zeroed(size_bytes: usize) -> io::Result<Self> {
        let memory = MmapMut::map_anon(size_bytes)?;
        // Large pages fill several times faster. Where there are none, small ones do.
        let _ = memory.advise(memmap2::Advice::HugePage);
        Ok(Self(Pages::Plain(memory)))
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Pages::Plain(memory) => memory,
            // SAFETY: the mapping is private, and its lease keeps the file as it is.
            Pages::Aligned(memory) => unsafe { memory.0.as_ref() },
        }
    }
}

impl DerefMut for Mapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Pages::Plain(memory) => memory,
            // SAFETY: as for reading.
            Pages::Aligned(memory) => unsafe { memory.0.as_mut() },
        }
    }
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// Part of a segment, mapped for a library that takes a pointer. It keeps the segment leased.
pub(crate) struct Window {
    memory: MmapRaw,
    _lease: Option<Arc<Lease>>,
}

impl Window {
    pub(crate) fn to_read(lease: &Lease, offset: u64, len: usize) -> io::Result<Self> {
        let memory = MmapOptions::new().offset(offset).len(len).populate().map_raw_read_only(&lease.file)?;
        Ok(Self { memory, _lease: None })
    }

    pub(crate) fn to_write(
        segment: &Segment,
        lease: Arc<Lease>,
        offset: u64,
        len: usize,
    ) -> io::Result<Self> {
        segment.expect(offset..offset + len as u64);
        let memory = MmapOptions::new().offset(offset).len(len).populate().map_raw(&segment.0)?;
        Ok(Self { memory, _lease: Some(lease) })
    }

    pub(crate) fn span(&self) -> (*mut u8, usize) {
        (self.memory.as_mut_ptr(), self.memory.len())
    }
}

/// Whether reading and writing the file never waits for a disk.
pub(crate) fn is_in_memory(file: &File) -> bool {
    fcntl_get_seals(file).is_ok()
}

/// Lends the socket up to `len` bytes of the file's own pages.
pub(crate) fn send_file(socket: impl AsFd, file: &File, mut offset: u64, len: usize) -> io::Result<usize> {
    Ok(sendfile(socket, file, Some(&mut offset), len)?)
}

/// A pipe through which a socket's bytes reach a file without a buffer in this process.
pub(crate) struct Splicer {
    out: OwnedFd,
    into: OwnedFd,
}

impl Splicer {
    pub(crate) fn new(size_bytes: usize) -> io::Result<Self> {
        let (out, into) = pipe_with(PipeFlags::CLOEXEC)?;
        // A user's pipes have a quota. A small one only takes more steps.
        let _ = fcntl_setpipe_size(&into, size_bytes);
        Ok(Self { out, into })
    }

    /// Moves up to `len` of the bytes that have arrived.
    pub(crate) fn copy(
        &self,
        socket: impl AsFd,
        file: &File,
        mut offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        let count = splice(socket, None, &self.into, None, len, SpliceFlags::NONBLOCK)?;
        let mut left = count;
        while left > 0 {
            let moving = || splice(&self.out, None, file, Some(&mut offset), left, SpliceFlags::empty());
            left -= rustix::io::retry_on_intr(moving)?;
        }
        Ok(count)
    }
}

/// Raises this process's limit on open descriptors as far as it may, and returns the limit.
pub fn raise_descriptor_limit() -> u64 {
    let limit = getrlimit(Resource::Nofile);
    // An unlimited hard limit cannot be taken up whole.
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(1 << 20).max(limit.current.unwrap_or(u64::MAX));
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The path to bind or dial: a leading `@` becomes the zero byte of the abstract namespace.
pub(crate) fn socket_path(path: &Path) -> PathBuf {
    match path.as_os_str().as_bytes() {
        [b'@', name @ ..] => OsString::from_vec([&[0], name].concat()).into(),
        _ => path.into(),
    }
}
