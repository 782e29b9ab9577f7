//! Encoding and decoding requests.

use bytemuck::{bytes_of, cast_slice};

use super::frame::{FrameReader, Header, build_malformed_error};
use super::spec::{FrameSpec, PackedSpec};
use crate::link::Link;
use crate::message::{ExclusiveOp, LeaseEvent, LifecycleRequest, ListFilter, Push, Request};
use crate::table::{Content, Population};
use crate::{Result, error};

const DECLARE: u8 = 1;
const PULL: u8 = 2;
const PUSH: u8 = 3;
const COMMIT: u8 = 4;
const ENTER: u8 = 5;
const EXIT: u8 = 6;
const ASSIGN: u8 = 7;
const LIST: u8 = 8;
const DESCRIBE: u8 = 9;
const FINISH: u8 = 10;
const FAIL: u8 = 11;
const COLLECTIVES: u8 = 32;
const LIMIT_STEPS: u8 = 33;
const NAME: u8 = 12;
const TIMELINE: u8 = 13;
const RESET: u8 = 14;
const RESEED: u8 = 15;
const PREPARE: u8 = 16;
const ABORT: u8 = 17;
const RESERVE: u8 = 18;
const RETRACT: u8 = 19;
const REMOVE: u8 = 20;
const DROP_TABLE: u8 = 21;
const MARK: u8 = 22;
const SIZE_HINT: u8 = 24;
const LIFECYCLE: u8 = 25;
const ANNOUNCE: u8 = 40;
const RETIRE: u8 = 41;
const LEASE: u8 = 42;

/// Encodes `request` into `link`. Returns `false` if `link` is full.
pub(crate) fn send_request(link: &mut dyn Link, request: &Request<'_>) -> Result<bool> {
    let build_header = |kind, option, table, count: usize, word| Header {
        kind,
        option,
        reserved: 0,
        table,
        count: count as u32,
        word,
    };
    match *request {
        Request::Declare { name, spec } => {
            let spec = spec.map(|spec| FrameSpec::pack(&spec, None));
            build_header(DECLARE, spec.is_some().into(), 0, 0, 0).send(
                link,
                spec.as_ref().map_or(&[], FrameSpec::as_bytes),
                name.as_bytes(),
            )
        }
        Request::Pull { table, content, offset, ids } => {
            build_header(PULL, content as u8, table, ids.len(), offset).send(link, cast_slice(ids), &[])
        }
        Request::Push(Push { table, lr, ids, gradients }) => {
            let sent_ids = ids.unwrap_or_default();
            build_header(PUSH, ids.is_some().into(), table, sent_ids.len(), lr.to_bits()).send(
                link,
                cast_slice(sent_ids),
                cast_slice(gradients),
            )
        }
        Request::Assign { table, content, ids, rows } => {
            build_header(ASSIGN, content as u8, table, ids.len(), 0).send(link, cast_slice(ids), cast_slice(rows))
        }
        Request::Remove { table, ids } => build_header(REMOVE, 0, table, ids.len(), 0).send(link, cast_slice(ids), &[]),
        Request::DropTable { name } => Header::new(DROP_TABLE).send(link, name.as_bytes(), &[]),
        Request::List { table, filter, cursor, max_ids } => {
            build_header(LIST, filter as u8, table, 0, max_ids).send(link, bytes_of(&cursor), &[])
        }
        Request::Mark { table, mark } => build_header(MARK, 0, table, 0, 0).send(link, bytes_of(&mark), &[]),
        Request::Describe { table } => build_header(DESCRIBE, 0, table, 0, 0).send(link, &[], &[]),
        Request::Name { table } => build_header(NAME, 0, table, 0, 0).send(link, &[], &[]),
        Request::Timeline { table, skip, max_rates } => {
            build_header(TIMELINE, 0, table, max_rates as usize, skip).send(link, &[], &[])
        }
        Request::RatesSinceMark { table, skip, max_rates } => {
            build_header(TIMELINE, 1, table, max_rates as usize, skip).send(link, &[], &[])
        }
        Request::Reset { table, rates } => build_header(RESET, 0, table, 0, 0).send_rates(link, rates),
        Request::Reseed { table, spec } => {
            build_header(RESEED, 0, table, 0, 0).send(link, bytes_of(&PackedSpec::pack(&spec)), &[])
        }
        Request::Announce { table, batch, ids } => {
            build_header(ANNOUNCE, 0, table, ids.len(), batch).send(link, cast_slice(ids), &[])
        }
        Request::Retire { batch } => build_header(RETIRE, 0, 0, 0, batch).send(link, &[], &[]),
        Request::Lease { table, event } => {
            let (option, word) = match event {
                LeaseEvent::Acquire => (0, 0),
                LeaseEvent::Advance { lr } => (1, lr.to_bits()),
                LeaseEvent::Flush => (2, 0),
                LeaseEvent::Release => (3, 0),
            };
            build_header(LEASE, option, table, 0, word).send(link, &[], &[])
        }
        Request::Lifecycle { table, ref request } => {
            let (option, max_keys, population, payload) = match request {
                LifecycleRequest::Describe => (0, 0, 0, &[][..]),
                LifecycleRequest::Restore(state) => (1, 0, 0, bytes_of(state)),
                LifecycleRequest::ListOldest { population, start, max_keys } => {
                    (2, *max_keys as usize, *population as u32, bytes_of(start))
                }
                LifecycleRequest::Evict { population, cutoff } => (3, 0, *population as u32, bytes_of(cutoff)),
            };
            build_header(LIFECYCLE, option, table, max_keys, population).send(link, payload, &[])
        }
        Request::SizeHint { table, rows } => build_header(SIZE_HINT, 0, table, 0, rows).send(link, &[], &[]),
        Request::Enter(operation) => build_header(ENTER, operation as u8, 0, 0, 0).send(link, &[], &[]),
        Request::Prepare(None) => Header::new(PREPARE).send(link, &[], &[]),
        Request::Commit { epoch } => build_header(COMMIT, 0, 0, 0, epoch).send(link, &[], &[]),
        Request::Abort { epoch, cause } => build_header(ABORT, 0, 0, 0, epoch).send_error(link, cause),
        Request::Reserve { table, ids } => {
            build_header(RESERVE, 0, table, ids.len(), 0).send(link, cast_slice(ids), &[])
        }
        Request::Retract { table, keeps_table } => {
            build_header(RETRACT, keeps_table.into(), table, 0, 0).send(link, &[], &[])
        }
        Request::Exit => Header::new(EXIT).send(link, &[], &[]),
        Request::Collectives { entered } => Header::new(COLLECTIVES).send(link, bytes_of(&entered), &[]),
        Request::LimitSteps => Header::new(LIMIT_STEPS).send(link, &[], &[]),
        Request::Finish => Header::new(FINISH).send(link, &[], &[]),
        Request::Fail(error) => Header::new(FAIL).send_error(link, error),
        Request::Step { .. } | Request::Prepare(Some(_)) => {
            Err(error!(Invalid, "borrowed pushes cannot be sent over a link"))
        }
    }
}

/// Decodes the request in `frame`, which must be 8-byte aligned.
///
/// # Errors
/// `Corrupt` if `frame` is malformed.
pub fn decode_request(frame: &[u8]) -> Result<Request<'_>> {
    let mut reader = FrameReader(frame);
    let header: Header = reader.read_value()?;
    let (table, count, option) = (header.table, header.count as usize, usize::from(header.option));
    let contents = [
        Content::Weights,
        Content::WeightsOrZero,
        Content::WithState,
        Content::Record,
        Content::FlaggedRecord,
        Content::Slot,
        Content::Pretrained,
        Content::Presence,
        Content::Activity,
        Content::TrackedRecord,
    ];
    let parse_content = || contents.get(option).copied().ok_or_else(build_malformed_error);
    let request = match header.kind {
        DECLARE => {
            let spec = header
                .parse_flag()?
                .then(|| reader.read_value::<PackedSpec>()?.unpack_with_lifecycle(&mut reader))
                .transpose()?;
            Request::Declare { spec, name: reader.read_text()? }
        }
        PULL => Request::Pull { table, content: parse_content()?, offset: header.word, ids: reader.read_slice(count)? },
        PUSH => {
            let ids = header.parse_flag()?.then(|| reader.read_slice(count)).transpose()?;
            Request::Push(Push { table, lr: f32::from_bits(header.word), ids, gradients: reader.read_floats()? })
        }
        ASSIGN => Request::Assign {
            table,
            content: parse_content()?,
            ids: reader.read_slice(count)?,
            rows: reader.read_floats()?,
        },
        REMOVE => Request::Remove { table, ids: reader.read_slice(count)? },
        DROP_TABLE => Request::DropTable { name: reader.read_text()? },
        LIST => {
            let filters = [ListFilter::All, ListFilter::Changed, ListFilter::Removed, ListFilter::Counted];
            let filter = *filters.get(option).ok_or_else(build_malformed_error)?;
            Request::List { table, filter, cursor: reader.read_value()?, max_ids: header.word }
        }
        MARK => Request::Mark { table, mark: reader.read_value()? },
        DESCRIBE => Request::Describe { table },
        NAME => Request::Name { table },
        TIMELINE if header.parse_flag()? => {
            Request::RatesSinceMark { table, skip: header.word, max_rates: header.count }
        }
        TIMELINE => Request::Timeline { table, skip: header.word, max_rates: header.count },
        RESET => Request::Reset { table, rates: reader.read_rates(&header)? },
        RESEED => Request::Reseed { table, spec: reader.read_value::<PackedSpec>()?.unpack()? },
        ANNOUNCE => Request::Announce { table, batch: header.word, ids: reader.read_slice(count)? },
        RETIRE => Request::Retire { batch: header.word },
        LEASE => {
            let events = [
                LeaseEvent::Acquire,
                LeaseEvent::Advance { lr: f32::from_bits(header.word) },
                LeaseEvent::Flush,
                LeaseEvent::Release,
            ];
            Request::Lease { table, event: *events.get(option).ok_or_else(build_malformed_error)? }
        }
        LIFECYCLE if cfg!(feature = "lifecycle") => {
            let populations = [Population::Rows, Population::Counts];
            let population = *populations.get(header.word as usize).ok_or_else(build_malformed_error)?;
            let request = match option {
                0 => LifecycleRequest::Describe,
                1 => LifecycleRequest::Restore(reader.read_value()?),
                2 => LifecycleRequest::ListOldest { population, start: reader.read_value()?, max_keys: header.count },
                3 => LifecycleRequest::Evict { population, cutoff: reader.read_value()? },
                _ => return Err(build_malformed_error()),
            };
            Request::Lifecycle { table, request }
        }
        SIZE_HINT => Request::SizeHint { table, rows: header.word },
        ENTER => Request::Enter(*ExclusiveOp::ALL.get(option).ok_or_else(build_malformed_error)?),
        PREPARE => Request::Prepare(None),
        COMMIT => Request::Commit { epoch: header.word },
        ABORT => Request::Abort { epoch: header.word, cause: reader.read_error(&header)? },
        RESERVE => Request::Reserve { table, ids: reader.read_slice(count)? },
        RETRACT => Request::Retract { table, keeps_table: header.parse_flag()? },
        EXIT => Request::Exit,
        COLLECTIVES => Request::Collectives { entered: reader.read_value()? },
        LIMIT_STEPS => Request::LimitSteps,
        FINISH => Request::Finish,
        FAIL => Request::Fail(reader.read_error(&header)?),
        _ => return Err(build_malformed_error()),
    };
    reader.finish(request)
}
