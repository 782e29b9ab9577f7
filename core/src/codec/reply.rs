//! Encoding and decoding replies.

use bytemuck::{bytes_of, cast_slice};

use super::frame::{FrameReader, HEADER_BYTES, Header, build_malformed_error};
use super::spec::{FrameSpec, PackedSpec};
use crate::debug::impl_debug;
use crate::link::Link;
use crate::message::{Declared, Reply, Responder};
use crate::table::{RowsMut, Stats};
use crate::{Result, error};

const DECLARED: u8 = 129;
const ROWS: u8 = 130;
const LISTED: u8 = 131;
const STATS: u8 = 132;
const DONE: u8 = 133;
const REFUSED: u8 = 134;
const FAILED: u8 = 135;
const BLOCKED_BY_COLLECTIVE: u8 = 160;
const NAMED: u8 = 136;
const TIMELINE: u8 = 137;
const GRANTED: u8 = 138;
const STEP_REJECTED: u8 = 139;
const OVER_BUDGET: u8 = 140;
const MARKED: u8 = 141;
const LIFECYCLE: u8 = 142;
const OLDEST: u8 = 143;
const ROWS_REFUSED: u8 = 168;

/// The part of a `Declared` payload that precedes the text of the optimizer's signature.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct DeclaredPrefix {
    quota: u64,
    spec: FrameSpec,
}

/// Encodes a server's replies into a link.
pub struct ReplyEncoder<'a>(pub &'a mut dyn Link);

impl_debug!([] ReplyEncoder<'_> {});

fn build_rows_header(count: usize, width: usize) -> Header {
    Header { count: count as u32, word: width as u32, ..Header::new(ROWS) }
}

impl Responder for ReplyEncoder<'_> {
    fn max_payload(&self) -> usize {
        self.0.max_frame() - HEADER_BYTES
    }

    fn send_reply(&mut self, reply: &Reply<'_>) -> Result<bool> {
        let link = &mut *self.0;
        match *reply {
            Reply::Declared(Declared { table, spec, state_len, ref optimizer_signature, max_ids, quota }) => {
                let header = Header { table, count: state_len, word: max_ids, ..Header::new(DECLARED) };
                let prefix = DeclaredPrefix { quota, spec: FrameSpec::pack(&spec, optimizer_signature.as_ref()) };
                header.send(
                    link,
                    &bytes_of(&prefix)[..size_of_val(&quota) + prefix.spec.as_bytes().len()],
                    optimizer_signature.as_ref().map_or("", |signature| signature.text()).as_bytes(),
                )
            }
            Reply::Rows { width, rows } => {
                build_rows_header(rows.len() / width.max(1) as usize, width as usize).send(link, cast_slice(rows), &[])
            }
            Reply::Listed { ids, next_cursor } => {
                let header =
                    Header { option: next_cursor.is_some().into(), count: ids.len() as u32, ..Header::new(LISTED) };
                header.send(link, bytes_of(&next_cursor.unwrap_or(0)), cast_slice(ids))
            }
            Reply::Lifecycle(state) => Header::new(LIFECYCLE).send(link, bytes_of(&state), &[]),
            Reply::Oldest { id_count, keys } => Header { count: keys.len() as u32, ..Header::new(OLDEST) }.send(
                link,
                bytes_of(&id_count),
                cast_slice(keys),
            ),
            Reply::Marked(mark) => Header::new(MARKED).send(link, bytes_of(&mark), &[]),
            Reply::Stats(Stats { rows, step }) => Header::new(STATS).send(link, bytes_of(&rows), bytes_of(&step)),
            Reply::BlockedByCollective { rank, entered } => {
                Header { word: rank, ..Header::new(BLOCKED_BY_COLLECTIVE) }.send(link, bytes_of(&entered), &[])
            }
            Reply::Named(name) => Header::new(NAMED).send(link, name.unwrap_or_default().as_bytes(), &[]),
            Reply::Timeline(rates) => Header::new(TIMELINE).send_rates(link, rates),
            Reply::Granted { step_count } => Header::new(GRANTED).send(link, bytes_of(&step_count), &[]),
            Reply::StepRejected { epoch, cause } => {
                Header { word: epoch, ..Header::new(STEP_REJECTED) }.send_error(link, cause)
            }
            Reply::OverBudget(error) => Header::new(OVER_BUDGET).send_error(link, error),
            Reply::Done => Header::new(DONE).send(link, &[], &[]),
            Reply::Refused(error) => Header::new(REFUSED).send_error(link, error),
            Reply::RowsRefused { row_count, error } => {
                Header { count: row_count, ..Header::new(ROWS_REFUSED) }.send_error(link, error)
            }
            Reply::Failed(error) => Header::new(FAILED).send_error(link, error),
        }
    }

    fn has_capacity_for_rows(&mut self, count: usize, width: usize) -> Result<bool> {
        Ok(self.0.reserve(HEADER_BYTES + 4 * count * width)?.is_some())
    }

    fn send_rows(&mut self, count: usize, width: usize, fill: &mut dyn FnMut(RowsMut<'_>)) -> Result<bool> {
        build_rows_header(count, width).send_with(self.0, 4 * count * width, &mut |payload| {
            let floats = bytemuck::try_cast_slice_mut(payload)
                .map_err(|_| error!(Invalid, "the link's send buffer is not 4-byte aligned"))?;
            fill(RowsMut::packed(floats));
            Ok(())
        })
    }
}

/// Decodes the reply in `frame`, which must be 8-byte aligned.
///
/// # Errors
/// `Corrupt` if `frame` is malformed.
pub fn decode_reply(frame: &[u8]) -> Result<Reply<'_>> {
    let mut reader = FrameReader(frame);
    let header: Header = reader.read_value()?;
    let count = header.count as usize;
    let reply = match header.kind {
        DECLARED => {
            let (quota, spec) = (reader.read_value()?, reader.read_value::<PackedSpec>()?);
            Reply::Declared(Declared {
                table: header.table,
                state_len: header.count,
                max_ids: header.word,
                quota,
                spec: spec.unpack_with_lifecycle(&mut reader)?,
                optimizer_signature: spec.unpack_signature(reader.read_text()?),
            })
        }
        ROWS => {
            Reply::Rows { width: header.word, rows: reader.read_slice(count.saturating_mul(header.word as usize))? }
        }
        LISTED => Reply::Listed {
            next_cursor: header.parse_flag()?.then_some(reader.read_value()?),
            ids: reader.read_slice(count)?,
        },
        LIFECYCLE => Reply::Lifecycle(reader.read_value()?),
        OLDEST => Reply::Oldest { id_count: reader.read_value()?, keys: reader.read_slice(count)? },
        MARKED => Reply::Marked(reader.read_value()?),
        STATS => Reply::Stats(Stats { rows: reader.read_value()?, step: reader.read_value()? }),
        BLOCKED_BY_COLLECTIVE => Reply::BlockedByCollective { rank: header.word, entered: reader.read_value()? },
        NAMED => Reply::Named(Some(reader.read_text()?).filter(|name| !name.is_empty())),
        TIMELINE => Reply::Timeline(reader.read_rates(&header)?),
        GRANTED => Reply::Granted { step_count: reader.read_value()? },
        STEP_REJECTED => Reply::StepRejected { epoch: header.word, cause: reader.read_error(&header)? },
        OVER_BUDGET => Reply::OverBudget(reader.read_error(&header)?),
        DONE => Reply::Done,
        REFUSED => Reply::Refused(reader.read_error(&header)?),
        ROWS_REFUSED => Reply::RowsRefused { row_count: header.count, error: reader.read_error(&header)? },
        FAILED => Reply::Failed(reader.read_error(&header)?),
        _ => return Err(build_malformed_error()),
    };
    reader.finish(reply)
}
