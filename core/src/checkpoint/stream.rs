//! The stream format of one table: a header, the name, the learning rates, blocks of counts and of rows, and a
//! checksum.

use core::fmt;

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use crc32fast::Hasher;
use embedded_io::{Error as _, Read, ReadExactError, Write};

use super::header::{TableHeader, VERSION, check_version};
use crate::codec::{PackedLifecycle, PackedSpec};
use crate::optim::Timeline;
use crate::table::{LifecycleState, RowLayout, TableSpec};
use crate::{Error, Name, Result, ensure, error};

const MAGIC: [u8; 12] = *b"embersync\0T\n";

/// The fields that follow the magic number and the version.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PackedHeader {
    spec: PackedSpec,
    step: u64,
    log_keep: f64,
    lr: f32,
    state_len: u32,
    stamp_len: u16,
    name_len: u16,
    rate_count: u32,
}

/// The fields that follow the name, if the table has a lifecycle.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct LifecycleHeader {
    settings: PackedLifecycle,
    state: LifecycleState,
}

/// The buffer for the rows of a transfer. It must hold at least one row, and a larger one is faster.
pub struct TransferBuffer<'a> {
    /// The buffer for the ids.
    pub ids: &'a mut [u64],
    /// The buffer for the weights, state and stamps.
    pub floats: &'a mut [f32],
}

impl TransferBuffer<'_> {
    /// The number of rows of `width` floats that fit. Fails if that is 0.
    pub(crate) fn count_rows(&self, width: usize) -> Result<usize> {
        let (id_count, float_count) = (self.ids.len(), self.floats.len());
        let row_count = id_count.min(float_count / width);
        ensure!(
            row_count > 0,
            Full("the transfer buffer is too small"),
            "the transfer buffer needs 1 id and {width} floats, got {id_count} and {float_count}"
        );
        Ok(row_count)
    }
}

impl fmt::Debug for TransferBuffer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransferBuffer")
            .field("id_count", &self.ids.len())
            .field("float_count", &self.floats.len())
            .finish()
    }
}

fn build_io_error(kind: embedded_io::ErrorKind) -> Error {
    error!(Io("the stream failed"), "the stream failed: {kind:?}")
}

/// Writes the parts of a stream, which the caller must supply in order.
pub(super) struct StreamWriter<W> {
    output: W,
    checksum: Hasher,
}

impl<W: Write> StreamWriter<W> {
    /// Writes `header` to `output`.
    pub(super) fn new(output: W, header: &TableHeader) -> Result<Self> {
        let packed = PackedHeader {
            spec: PackedSpec::pack(&header.spec).with_signature(header.optimizer_signature.as_ref()),
            step: header.timeline.step,
            log_keep: header.timeline.log_keep,
            lr: header.spec.lr,
            state_len: header.layout.state as u32,
            stamp_len: header.layout.stamp as u16,
            name_len: header.name.len() as u16,
            rate_count: header.timeline.rates,
        };
        let mut writer = Self { output, checksum: Hasher::new() };
        for part in [&MAGIC, bytes_of(&VERSION), bytes_of(&packed), header.name.as_bytes()] {
            writer.write_bytes(part)?;
        }
        if header.spec.lifecycle.is_enabled() {
            let (settings, state) =
                (PackedLifecycle::pack(&header.spec.lifecycle), header.lifecycle.unwrap_or_default());
            writer.write_bytes(bytes_of(&LifecycleHeader { settings, state }))?;
        }
        Ok(writer)
    }

    fn write_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.checksum.update(bytes);
        self.output.write_all(bytes).map_err(|cause| build_io_error(cause.kind()))
    }

    pub(super) fn write_learning_rates(&mut self, learning_rates: &[f32]) -> Result<()> {
        self.write_bytes(cast_slice(learning_rates))
    }

    /// Writes one block of `counts`. An empty one is the last.
    pub(super) fn write_counts(&mut self, counts: &[[u64; 2]]) -> Result<()> {
        self.write_bytes(bytes_of(&(counts.len() as u32)))?;
        self.write_bytes(cast_slice(counts))
    }

    /// Writes one block. Each id precedes its row, so that a reader's buffer can be smaller than the block.
    pub(super) fn write_rows(&mut self, ids: &[u64], rows: &[f32]) -> Result<()> {
        let Some(width) = rows.len().checked_div(ids.len()) else { return Ok(()) };
        self.write_bytes(bytes_of(&(ids.len() as u32)))?;
        ids.iter().zip(rows.chunks_exact(width)).try_for_each(|(id, row)| {
            self.write_bytes(bytes_of(id))?;
            self.write_bytes(cast_slice(row))
        })
    }

    /// Writes the empty final block and the checksum, and flushes the output.
    pub(super) fn finish(mut self) -> Result<()> {
        self.write_bytes(&[0; 4])?;
        self.write_bytes(bytes_of(&self.checksum.clone().finalize()))?;
        self.output.flush().map_err(|cause| build_io_error(cause.kind()))
    }
}

/// Reads a saved table from a stream, and no byte past its end. The data is verified only once
/// [`read_rows`](Self::read_rows) has returned `None`.
///
/// Every method fails with `Corrupt` if the stream is truncated or damaged, and with `Io` if reading fails.
pub struct StreamReader<R> {
    input: R,
    checksum: Hasher,
    width: usize,
    remaining_rates: usize,
    /// The unread counts of the current block; `None` after the last block, or if the table has no counts.
    remaining_counts: Option<u32>,
    /// The unread rows of the current block; `None` after the last block.
    remaining_rows: Option<u32>,
}

impl<R: Read> StreamReader<R> {
    /// Reads and validates the header from `input`.
    pub fn open(input: R) -> Result<(TableHeader, Self)> {
        let mut reader = Self {
            input,
            checksum: Hasher::new(),
            width: 0,
            remaining_rates: 0,
            remaining_counts: None,
            remaining_rows: Some(0),
        };
        ensure!(reader.read_value::<[u8; 12]>()? == MAGIC, Corrupt, "the stream is not a saved table");
        check_version(reader.read_value()?)?;
        let packed: PackedHeader = reader.read_value()?;
        let build_error = || error!(Corrupt, "the stream's header is invalid");
        let name = &mut [0; Name::MAX_BYTES];
        let name = name.get_mut(..packed.name_len.into()).ok_or_else(build_error)?;
        reader.read_bytes(name)?;
        let name = str::from_utf8(name).ok().and_then(|name| Name::new(name).ok()).ok_or_else(build_error)?;
        let mut spec = TableSpec { lr: packed.lr, ..packed.spec.unpack().map_err(|_| build_error())? };
        let mut lifecycle = None;
        if packed.spec.has_lifecycle() {
            let LifecycleHeader { settings, state } = reader.read_value()?;
            (spec.lifecycle, lifecycle) = (settings.unpack(), Some(state));
        }
        let layout = RowLayout { dim: spec.dim, state: packed.state_len as usize, stamp: packed.stamp_len.into() };
        let timeline = Timeline { step: packed.step, log_keep: packed.log_keep, rates: packed.rate_count };
        let header = TableHeader {
            name,
            spec,
            layout,
            timeline,
            lifecycle,
            optimizer_signature: packed.spec.unpack_signature(""),
        };
        header.check(&[]).map_err(|_| build_error())?;
        (reader.width, reader.remaining_rates) = (header.width(), packed.rate_count as usize);
        reader.remaining_counts = header.has_counts().then_some(0);
        Ok((header, reader))
    }

    fn read_bytes(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.input.read_exact(bytes).map_err(|cause| match cause {
            ReadExactError::UnexpectedEof => error!(Corrupt, "the stream is truncated"),
            ReadExactError::Other(cause) => build_io_error(cause.kind()),
        })?;
        self.checksum.update(bytes);
        Ok(())
    }

    fn read_value<T: Pod>(&mut self) -> Result<T> {
        let mut value = T::zeroed();
        self.read_bytes(bytes_of_mut(&mut value)).map(|()| value)
    }

    /// Reads as many of the next learning rates as fit in `buffer`. The result is empty after the last.
    pub fn read_learning_rates<'a>(&mut self, buffer: &'a mut [f32]) -> Result<&'a [f32]> {
        let rate_count = self.remaining_rates.min(buffer.len());
        self.remaining_rates -= rate_count;
        self.read_bytes(cast_slice_mut(&mut buffer[..rate_count]))?;
        Ok(&buffer[..rate_count])
    }

    /// Reads the next counts into `buffer`. All learning rates must have been read. The result is empty after the last.
    pub fn read_counts<'a>(&mut self, buffer: &'a mut [[u64; 2]]) -> Result<&'a [[u64; 2]]> {
        if self.remaining_counts == Some(0) {
            self.remaining_counts = Some(self.read_value()?).filter(|&block_len| block_len > 0);
        }
        let id_count = self.remaining_counts.map_or(0, |remaining| buffer.len().min(remaining as usize));
        self.remaining_counts = self.remaining_counts.map(|remaining| remaining - id_count as u32);
        self.read_bytes(cast_slice_mut(&mut buffer[..id_count]))?;
        Ok(&buffer[..id_count])
    }

    /// Reads the next ids and rows into `buffer`, skipping any unread learning rates and counts. Returns `None` after
    /// the last row, once the checksum is verified.
    pub fn read_rows<'a>(&mut self, buffer: &'a mut TransferBuffer<'_>) -> Result<Option<(&'a [u64], &'a mut [f32])>> {
        let (max_rows, width, mut count) = (buffer.count_rows(self.width)?, self.width, 0);
        while !self.read_learning_rates(buffer.floats)?.is_empty() {}
        while cfg!(feature = "lifecycle") && self.remaining_counts.is_some() {
            self.read_counts(&mut [[0; 2]; 8])?;
        }
        while let (true, Some(remaining_rows)) = (count < max_rows, self.remaining_rows) {
            if remaining_rows == 0 {
                self.remaining_rows = Some(self.read_value()?).filter(|&block_len| block_len > 0);
                if self.remaining_rows.is_none() {
                    let expected = self.checksum.clone().finalize();
                    ensure!(self.read_value::<u32>()? == expected, Corrupt, "the stream's checksum does not match");
                }
                continue;
            }
            buffer.ids[count] = self.read_value()?;
            self.read_bytes(cast_slice_mut(&mut buffer.floats[count * width..][..width]))?;
            (count, self.remaining_rows) = (count + 1, Some(remaining_rows - 1));
        }
        Ok((count > 0).then(|| (&buffer.ids[..count], &mut buffer.floats[..count * width])))
    }

    /// Reads the rest of the stream through `buffer`, and verifies its checksum.
    pub fn verify(mut self, buffer: &mut TransferBuffer<'_>) -> Result<()> {
        while self.read_rows(buffer)?.is_some() {}
        Ok(())
    }
}

impl<R> fmt::Debug for StreamReader<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamReader").field("width", &self.width).finish_non_exhaustive()
    }
}
