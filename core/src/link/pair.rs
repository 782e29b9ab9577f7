//! An in-process link.

use alloc::{collections::VecDeque, sync::Arc, vec::Vec};

use spin::mutex::SpinMutex;

use super::{Link, check_frame_len};
use crate::debug::impl_debug;
use crate::{Error, ErrorKind, Result, error};

/// One end of an in-memory link. Frames are moved to the peer without a copy.
pub struct MemoryLink {
    shared: Arc<SpinMutex<Shared>>,
    /// The index of the queue that this end sends to.
    queue_index: usize,
    max_frame: usize,
    depth: usize,
    reserved: Option<Frame>,
    peeked: Option<Frame>,
}

impl_debug!([] MemoryLink { max_frame, depth });

#[derive(Default)]
struct Shared {
    queues: [FrameQueue; 2],
    free_frames: Vec<Frame>,
    /// The queue index of the end that closed first, and its cause.
    termination: Option<(usize, Error)>,
}

#[derive(Default)]
struct FrameQueue {
    frames: VecDeque<Frame>,
    unreleased_count: usize,
}

#[derive(Default)]
struct Frame {
    words: Vec<u64>,
    len: usize,
}

impl MemoryLink {
    /// Creates two connected ends. Each can have `depth` unreleased frames of up to `max_frame` bytes.
    pub fn pair(max_frame: usize, depth: usize) -> (Self, Self) {
        let shared = Arc::<SpinMutex<Shared>>::default();
        let new_end =
            |queue_index| Self { shared: shared.clone(), queue_index, max_frame, depth, reserved: None, peeked: None };
        (new_end(0), new_end(1))
    }
}

impl Shared {
    fn check(&self) -> Result<()> {
        self.termination.as_ref().map_or(Ok(()), |(_, cause)| Err(cause.clone()))
    }

    /// Like `check`, but succeeds for the end `queue_index` after its peer closed with the kind `Closed`.
    fn check_failure(&self, queue_index: usize) -> Result<()> {
        match &self.termination {
            Some((closed_by, cause)) if *closed_by != queue_index && cause.kind() == ErrorKind::Closed => Ok(()),
            _ => self.check(),
        }
    }
}

impl Link for MemoryLink {
    fn max_frame(&self) -> usize {
        self.max_frame
    }

    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        check_frame_len(len, self.max_frame)?;
        let mut shared = self.shared.lock();
        shared.check()?;
        if shared.queues[self.queue_index].unreleased_count >= self.depth {
            return Ok(None);
        }
        let frame = self.reserved.get_or_insert_with(|| shared.free_frames.pop().unwrap_or_default());
        drop(shared);
        frame.words.resize(frame.words.len().max(len.div_ceil(8)), 0);
        frame.len = len;
        Ok(Some(&mut bytemuck::cast_slice_mut(&mut frame.words)[..len]))
    }

    fn commit(&mut self, len: usize) {
        let Some(mut frame) = self.reserved.take() else { return };
        frame.len = frame.len.min(len);
        let queue = &mut self.shared.lock().queues[self.queue_index];
        queue.frames.push_back(frame);
        queue.unreleased_count += 1;
    }

    fn flush(&mut self) -> Result<bool> {
        self.shared.lock().check_failure(self.queue_index).map(|()| true)
    }

    fn peek(&mut self) -> Result<Option<&[u8]>> {
        let mut shared = self.shared.lock();
        shared.check_failure(self.queue_index)?;
        self.peeked = self.peeked.take().or_else(|| shared.queues[1 - self.queue_index].frames.pop_front());
        match &self.peeked {
            Some(frame) => Ok(Some(&bytemuck::cast_slice(&frame.words)[..frame.len])),
            None => shared.check().map(|()| None),
        }
    }

    fn release(&mut self) {
        let Some(frame) = self.peeked.take() else { return };
        let mut shared = self.shared.lock();
        shared.queues[1 - self.queue_index].unreleased_count -= 1;
        shared.free_frames.push(frame);
    }

    fn close(&mut self, cause: &Error) {
        self.shared.lock().termination.get_or_insert_with(|| (self.queue_index, cause.clone()));
    }
}

impl Drop for MemoryLink {
    fn drop(&mut self) {
        self.close(&error!(Closed, "the link was closed"));
    }
}
