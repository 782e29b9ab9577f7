//! A link behind a mutex, whose frames stay borrowed after the mutex is unlocked. The driver thread can therefore send
//! heartbeats while the owner reads or fills a frame.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use embersync_core::link::{Link, Settings, Storage, StreamLink};
use embersync_core::{Result, error};

use crate::stream::MaybeTlsStream;

/// A zeroed allocation that is only borrowed by range, never as a whole. Untouched pages use no physical memory.
pub(crate) struct RawBuffer(NonNull<[u64]>);

// SAFETY: a `RawBuffer` owns its allocation, as a `Box` does.
unsafe impl Send for RawBuffer {}

impl RawBuffer {
    fn new(len: usize) -> Result<Self> {
        let words = bytemuck::try_zeroed_slice_box(len / 8)
            .map_err(|()| error!(Full, "cannot allocate a link buffer of {len} bytes"))?;
        Ok(Self(NonNull::from(Box::leak(words))))
    }

    #[inline]
    fn get_slice_ptr(&self, range: Range<usize>) -> *mut [u8] {
        assert!(range.start <= range.end && range.end <= self.0.len() * 8);
        ptr::slice_from_raw_parts_mut(self.0.as_ptr().cast::<u8>().wrapping_add(range.start), range.len())
    }
}

impl Storage for RawBuffer {
    #[inline]
    fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: `range` is in bounds, and the contract of `Storage` guarantees that it is not mutably borrowed.
        unsafe { &*self.get_slice_ptr(range) }
    }

    #[inline]
    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: `range` is in bounds, and the contract of `Storage` guarantees that it is not borrowed.
        unsafe { &mut *self.get_slice_ptr(range) }
    }

    fn copy(&mut self, source: Range<usize>, offset: usize) {
        let (len, destination) = (source.len(), self.get_slice_ptr(offset..offset + source.len()));
        // SAFETY: both ranges are in bounds, and the contract of `Storage` guarantees that neither is borrowed.
        unsafe { ptr::copy(self.get_slice_ptr(source).cast::<u8>(), destination.cast(), len) };
    }
}

impl Drop for RawBuffer {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a `Box`. A borrowed frame keeps its `FrameAccess`, and so this buffer, alive.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

pub(crate) type FramedStream = StreamLink<MaybeTlsStream, RawBuffer>;

/// A link and the state `T` that its users share. Only its [`FrameAccess`] may call the methods of [`Link`] on the
/// link, and no user may replace the link.
pub(crate) struct SharedLink<T>(Mutex<(FramedStream, T)>);

impl<T> SharedLink<T> {
    pub(crate) fn lock(&self) -> MutexGuard<'_, (FramedStream, T)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The unique handle through which a link's frames are borrowed.
pub(crate) struct FrameAccess<T>(Arc<SharedLink<T>>);

/// A hook that runs after each call through a [`FrameAccess`], before the mutex is unlocked.
pub(crate) trait PostCallHook {
    fn inspect_link(&mut self, link: &FramedStream);
}

impl<T: PostCallHook> FrameAccess<T> {
    pub(crate) fn new(stream: MaybeTlsStream, settings: Settings, hook: T) -> Result<Self> {
        let link = StreamLink::with_storage(stream, settings, RawBuffer::new)?;
        Ok(Self(Arc::new(SharedLink(Mutex::new((link, hook))))))
    }

    pub(crate) fn shared(&self) -> &Arc<SharedLink<T>> {
        &self.0
    }

    /// Runs `operation` on the locked link. No frame is borrowed meanwhile, because `self` is borrowed mutably.
    #[inline]
    pub(crate) fn with_link<R>(&mut self, operation: impl FnOnce(&mut FramedStream) -> R) -> R {
        let (link, hook) = &mut *self.0.lock();
        let result = operation(link);
        hook.inspect_link(link);
        result
    }

    /// [`Link::reserve`], with a buffer that outlives the mutex guard.
    pub(crate) fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        let buffer = self.with_link(|link| link.reserve(len).map(|buffer| buffer.map(ptr::from_mut)))?;
        // SAFETY: the link does not access these bytes before the next call of a `Link` method. Only `self` makes
        // such calls, and the returned slice borrows it mutably.
        Ok(buffer.map(|buffer| unsafe { &mut *buffer }))
    }

    /// [`Link::peek`], with a frame that outlives the mutex guard.
    pub(crate) fn peek(&mut self) -> Result<Option<&[u8]>> {
        let frame = self.with_link(|link| link.peek().map(|frame| frame.map(ptr::from_ref)))?;
        // SAFETY: as in `reserve`.
        Ok(frame.map(|frame| unsafe { &*frame }))
    }
}
