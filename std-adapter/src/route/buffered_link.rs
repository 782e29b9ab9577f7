//! A link that a cache's mover can use while it holds the cache's lock, because the I/O happens in separate calls.

use std::collections::VecDeque;
use std::ops::Range;

use embersync_core::link::{Link, check_frame_len};

use crate::{Error, Result};

/// Buffers the frames of `inner`. Only [`receive_frame`](Self::receive_frame) and
/// [`transmit_frames`](Self::transmit_frames) call it.
pub(super) struct BufferedLink<L> {
    pub(super) inner: L,
    max_frame: usize,
    /// Whether calls go directly to `inner`, whose transport does no I/O.
    is_direct: bool,
    /// The committed frames, each aligned to a word.
    send_buffer: Vec<u64>,
    /// The byte range in `send_buffer` of each frame that `inner` has not accepted yet.
    unsent_frames: VecDeque<Range<usize>>,
    send_error: Option<Error>,
    receive_buffer: Vec<u64>,
    /// The length of the frame in `receive_buffer`, or the error that `inner` returned instead.
    received_len: Result<Option<usize>>,
}

impl<L: Link> BufferedLink<L> {
    pub(super) fn new(inner: L, is_direct: bool) -> Self {
        Self {
            max_frame: inner.max_frame(),
            inner,
            is_direct,
            send_buffer: Vec::new(),
            unsent_frames: VecDeque::new(),
            send_error: None,
            receive_buffer: Vec::new(),
            received_len: Ok(None),
        }
    }

    /// Copies the next frame from `inner`, unless the previous one is unreleased.
    pub(super) fn receive_frame(&mut self) {
        if self.is_direct || !matches!(self.received_len, Ok(None)) {
            return;
        }
        self.received_len = self.inner.peek().map(|frame| {
            let frame = frame?;
            get_byte_range(&mut self.receive_buffer, 0..frame.len()).copy_from_slice(frame);
            Some(frame.len())
        });
        if let Ok(Some(_)) = self.received_len {
            self.inner.release();
        }
    }

    /// Passes the committed frames to `inner`. Returns whether it accepted one or failed.
    pub(super) fn transmit_frames(&mut self) -> bool {
        if self.is_direct || self.send_error.is_some() {
            return false;
        }
        let frame_count = self.unsent_frames.len();
        self.send_error = self.send_and_flush().err();
        self.send_error.is_some() || self.unsent_frames.len() < frame_count
    }

    fn send_and_flush(&mut self) -> Result<()> {
        while let Some(range) = self.unsent_frames.front()
            && self.inner.send(get_byte_range(&mut self.send_buffer, range.clone()))?
        {
            self.unsent_frames.pop_front();
        }
        self.inner.flush().map(drop)
    }

    /// The offset in `send_buffer` of the next frame.
    fn compute_send_offset(&self) -> usize {
        self.unsent_frames.back().map_or(0, |range| range.end.next_multiple_of(8))
    }

    fn check_send_error(&self) -> Result<()> {
        self.send_error.clone().map_or(Ok(()), Err)
    }
}

impl<L: Link> Link for BufferedLink<L> {
    fn max_frame(&self) -> usize {
        self.max_frame
    }

    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        if self.is_direct {
            return self.inner.reserve(len);
        }
        self.check_send_error()?;
        check_frame_len(len, self.max_frame)?;
        let offset = self.compute_send_offset();
        Ok((offset + len <= self.max_frame).then(|| get_byte_range(&mut self.send_buffer, offset..offset + len)))
    }

    fn commit(&mut self, len: usize) {
        if self.is_direct {
            return self.inner.commit(len);
        }
        let offset = self.compute_send_offset();
        self.unsent_frames.push_back(offset..offset + len);
    }

    fn flush(&mut self) -> Result<bool> {
        if self.is_direct {
            return self.inner.flush();
        }
        self.check_send_error().map(|()| self.unsent_frames.is_empty())
    }

    fn peek(&mut self) -> Result<Option<&[u8]>> {
        if self.is_direct {
            return self.inner.peek();
        }
        Ok(self.received_len.clone()?.map(|len| &*get_byte_range(&mut self.receive_buffer, 0..len)))
    }

    fn release(&mut self) {
        if self.is_direct {
            self.inner.release();
        } else if let Ok(len) = &mut self.received_len {
            *len = None;
        }
    }

    fn close(&mut self, cause: &Error) {
        self.inner.close(cause);
    }
}

/// Returns the bytes of `words` in `range`, and first extends `words` to cover it.
fn get_byte_range(words: &mut Vec<u64>, range: Range<usize>) -> &mut [u8] {
    words.resize(words.len().max(range.end.div_ceil(8)), 0);
    &mut bytemuck::cast_slice_mut(words)[range]
}

#[cfg(test)]
mod tests {
    use embersync_core::link::MemoryLink;

    use super::*;

    #[test]
    fn frames_cross_the_inner_link_only_in_the_transfer_calls() -> Result<()> {
        let (inner, mut peer) = MemoryLink::pair(256, 2);
        let mut link = BufferedLink::new(inner, false);
        let frames = [vec![1; 3], vec![2; 100], vec![3; 9]];
        for frame in &frames {
            assert!(link.send(frame)?);
        }
        assert!(!link.send(&[4; 200])? && !link.flush()?, "the buffer holds at most `max_frame` bytes");
        assert_eq!(peer.peek()?, None);
        for frame in &frames {
            link.transmit_frames();
            assert_eq!(peer.peek()?, Some(&frame[..]));
            peer.release();
        }
        assert!(link.flush()? && !link.transmit_frames());

        assert!(peer.send(&[5; 7])? && peer.send(&[6])? && peer.flush()?);
        for expected in [&[5; 7][..], &[6]] {
            assert_eq!(link.peek()?, None);
            link.receive_frame();
            link.receive_frame();
            assert_eq!(link.peek()?, Some(expected));
            link.release();
        }
        drop(peer);
        link.receive_frame();
        assert!(link.peek().is_err());
        Ok(())
    }
}
