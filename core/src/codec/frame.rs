//! The frame header, and a reader for the payload.

use bytemuck::{Pod, Zeroable};

use crate::link::Link;
use crate::optim::{Rates, Timeline};
use crate::table::{Content, RowLayout};
use crate::{Error, ErrorRef, Result, ensure, error};

/// The size of a frame's header in bytes.
pub const HEADER_BYTES: usize = size_of::<Header>();

/// Returns a `Full` error if one record of `table`, with its id, exceeds `max_payload` bytes.
pub(crate) fn check_row_fits(table: &str, layout: RowLayout, max_payload: usize) -> Result<()> {
    let required_payload = 8 + 4 * layout.width(Content::Record);
    let (required_frame, max_frame) = (required_payload + HEADER_BYTES, max_payload.saturating_add(HEADER_BYTES));
    ensure!(
        required_payload <= max_payload,
        Full("a row does not fit in a frame"),
        "a row of table {table} needs frames of {required_frame} bytes, but the link's max_frame is {max_frame}"
    );
    Ok(())
}

/// The meaning of `option`, `count` and `word` depends on `kind`. Unused fields are zero.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) kind: u8,
    pub(super) option: u8,
    pub(super) reserved: u16,
    pub(super) table: u32,
    pub(super) count: u32,
    pub(super) word: u32,
}

impl Header {
    pub(super) fn new(kind: u8) -> Self {
        Self { kind, ..Self::default() }
    }

    /// Sends a frame with this header and the payload `first` followed by `second`. Returns `false` if `link` is full.
    pub(super) fn send(self, link: &mut dyn Link, first: &[u8], second: &[u8]) -> Result<bool> {
        self.send_with(link, first.len() + second.len(), &mut |payload| {
            let (first_part, second_part) = payload.split_at_mut(first.len());
            first_part.copy_from_slice(first);
            second_part.copy_from_slice(second);
            Ok(())
        })
    }

    /// Sends a frame whose payload of `len` bytes `fill` writes in place.
    pub(super) fn send_with(
        self,
        link: &mut dyn Link,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        let (len, max_frame) = (HEADER_BYTES + len, link.max_frame());
        ensure!(
            len <= max_frame,
            Full("a message exceeds the link's max_frame"),
            "a message needs a frame of {len} bytes, but the link's max_frame is {max_frame}"
        );
        let Some(frame) = link.reserve(len)? else { return Ok(false) };
        let (header, payload) = frame[..len].split_at_mut(HEADER_BYTES);
        header.copy_from_slice(bytemuck::bytes_of(&self));
        fill(payload)?;
        link.commit(len);
        Ok(true)
    }

    /// Sends `error`, with its message truncated to fit the frame.
    pub(super) fn send_error(self, link: &mut dyn Link, error: ErrorRef<'_>) -> Result<bool> {
        let (code, message) = error.encode(link.max_frame() - HEADER_BYTES);
        Self { option: code, ..self }.send(link, message, &[])
    }

    /// Sends a timeline and some of its learning rates.
    pub(super) fn send_rates(self, link: &mut dyn Link, Rates { timeline, skip, rates }: Rates<'_>) -> Result<bool> {
        let (header, words) =
            (Self { count: timeline.rates, word: skip, ..self }, [timeline.step, timeline.log_keep.to_bits()]);
        header.send(link, bytemuck::bytes_of(&words), bytemuck::cast_slice(rates))
    }

    pub(super) fn parse_flag(&self) -> Result<bool> {
        [false, true].get(usize::from(self.option)).copied().ok_or_else(build_malformed_error)
    }
}

pub(super) fn build_malformed_error() -> Error {
    error!(Corrupt, "a frame is malformed")
}

/// The unread bytes of a frame.
pub(super) struct FrameReader<'a>(pub(super) &'a [u8]);

impl<'a> FrameReader<'a> {
    pub(super) fn read_value<T: Pod>(&mut self) -> Result<T> {
        self.read_slice(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    pub(super) fn read_slice<T: Pod>(&mut self, element_count: usize) -> Result<&'a [T]> {
        let bytes =
            self.0.split_off(..element_count.saturating_mul(size_of::<T>())).ok_or_else(build_malformed_error)?;
        bytemuck::try_cast_slice(bytes).map_err(|_| build_malformed_error())
    }

    pub(super) fn read_floats(&mut self) -> Result<&'a [f32]> {
        self.read_slice(self.0.len() / 4)
    }

    pub(super) fn read_rates(&mut self, header: &Header) -> Result<Rates<'a>> {
        let timeline = Timeline { step: self.read_value()?, log_keep: self.read_value()?, rates: header.count };
        Ok(Rates { timeline, skip: header.word, rates: self.read_floats()? })
    }

    pub(super) fn read_error(&mut self, header: &Header) -> Result<ErrorRef<'a>> {
        ErrorRef::decode(header.option, core::mem::take(&mut self.0)).ok_or_else(build_malformed_error)
    }

    pub(super) fn read_text(&mut self) -> Result<&'a str> {
        str::from_utf8(core::mem::take(&mut self.0)).map_err(|_| build_malformed_error())
    }

    /// Returns `message`, or a `Corrupt` error if unread bytes remain.
    pub(super) fn finish<T>(self, message: T) -> Result<T> {
        if self.0.is_empty() { Ok(message) } else { Err(build_malformed_error()) }
    }
}
