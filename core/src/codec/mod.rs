//! The encoding of messages as frames.
//!
//! A frame is a 16-byte header and a payload, little-endian. Ids and rows are aligned, so decoding does not copy them.
//! `docs/protocol.md` has the layout of each message.

mod frame;
mod reply;
mod request;
mod spec;

pub use frame::HEADER_BYTES;
pub(crate) use frame::check_row_fits;
pub use reply::{ReplyEncoder, decode_reply};
pub use request::decode_request;
pub(crate) use request::send_request;
pub(crate) use spec::{PackedLifecycle, PackedSpec};

#[cfg(target_endian = "big")]
compile_error!("frames and records are used in place, which needs a little-endian target");
