//! The client's and the server's end of a link, and the decoders of the frames that it carries.
//!
//! `docs/protocol.md` has the layout of each message.

mod ends;

pub use ends::{LinkPort, serve};

pub use crate::codec::{HEADER_BYTES, ReplyEncoder, decode_reply, decode_request};
