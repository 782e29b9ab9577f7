//! The error type and its encoding. The tests hold for every combination of core's features.

use core::mem::MaybeUninit;

use embersync_core::link::{decode_cause, encode_cause};
use embersync_core::memory::Memory;
use embersync_core::server::{Limits, Server, ServerConfig, append_incomplete_tables};
use embersync_core::worker::{Call, Direct, Worker, WorkerConfig};
use embersync_core::{Error, ErrorKind, ErrorRef, ErrorTag, Result, error};

const HAS_DETAILS: bool = cfg!(feature = "error-details");

/// Encodes `error` into at most `capacity` bytes, as a link's close record does, and decodes it.
fn send_to_peer(error: &Error, capacity: usize) -> Error {
    let mut buffer = vec![0; capacity];
    let len = encode_cause(error, &mut buffer);
    decode_cause(&buffer[..len])
}

#[test]
fn constant_messages_are_kept() {
    assert_eq!(error!(Invalid, "dim is zero").message(), "dim is zero");
    assert_eq!(Error::new(ErrorKind::Io, format_args!("sensor failed")).message(), "sensor failed");
    assert_eq!(error!(Invalid, "dim is zero").to_ref().to_error().message(), "dim is zero");
}

#[test]
fn formatted_messages_have_their_values_or_no_placeholder() {
    let rows = 7;
    let errors = [error!(Full("shard is full"), "shard is full at {rows} rows"), error!(Full, "{} rows", rows)];
    let expected = match HAS_DETAILS {
        true => ["shard is full at 7 rows", "7 rows"],
        false => ["shard is full", ErrorKind::Full.description()],
    };
    assert_eq!(errors.each_ref().map(Error::message), expected);
}

#[test]
fn a_local_server_rejection_keeps_its_message() -> Result<()> {
    let limits = Limits { tables: 1, ids: 8, rows: 8, quota: 1024, readers: 0 };
    let mut storage = [[MaybeUninit::uninit(); 8192]; 2];
    let [server_memory, worker_memory] = storage.each_mut().map(|bytes| Memory::lent(bytes));
    let server = &mut Server::new(ServerConfig::new(limits), server_memory)?;
    let mut worker = Worker::new(WorkerConfig::new(limits), worker_memory)?;
    let spec = embersync_core::table::TableSpec::ranged(1 << 20, 1);
    let error = worker.declare("items", &spec)?.wait(&mut [Direct { server, peer: 0 }], |_| Ok(())).unwrap_err();
    assert!(error.kind() == ErrorKind::Full && error.message().contains("out of memory"), "{error}");
    Ok(())
}

#[test]
fn every_code_byte_is_rejected_or_round_trips() {
    let decoded = Vec::from_iter((0..=u8::MAX).filter_map(|code| Some((code, ErrorRef::decode(code, b"text")?))));
    assert_eq!(decoded.len(), 13 * 4, "13 kinds, and 2 tags that are sent");
    for (code, error) in decoded {
        assert_eq!(error.encode(usize::MAX), (code, &b"text"[..]));
    }
    assert_eq!(ErrorRef::decode(0, b"\xff"), None);
}

#[test]
fn truncation_ends_at_a_character_boundary() {
    let error = ErrorRef::new(ErrorKind::Io, "a\u{e9}b");
    assert_eq!([0, 1, 2, 3, 4, 5].map(|max_len| error.encode(max_len).1.len()), [0, 1, 1, 3, 4, 4]);
}

#[test]
fn tags_survive_context_and_only_protocol_tags_reach_a_peer() {
    let error = error!(Full, "cause").with_tag(ErrorTag::CacheTooSmall).with_tag(ErrorTag::ConnectionRefused);
    let error = error.context("server 0");
    assert!(error.has_tag(ErrorTag::CacheTooSmall) && error.has_tag(ErrorTag::ConnectionRefused));
    let received = send_to_peer(&error, 256);
    assert!(received.has_tag(ErrorTag::CacheTooSmall) && !received.has_tag(ErrorTag::ConnectionRefused));
    assert_eq!(received.kind(), ErrorKind::Full);
    assert_eq!(received.message(), if HAS_DETAILS { "server 0: cause" } else { ErrorKind::Full.description() });
}

#[cfg(feature = "error-details")]
#[test]
fn incomplete_tables_are_listed_once_whatever_the_message_contains() {
    let add_list = |error| append_incomplete_tables(error, ["items"].into_iter());
    let listed = add_list(error!(PeerLost, "x"));
    assert!(listed.message().ends_with(" items"), "{listed}");
    assert_eq!(add_list(send_to_peer(&listed, 256)), listed);
    assert_eq!(add_list(send_to_peer(&listed, 2)), listed, "a list that was truncated is appended again");

    let quoted = error!(PeerLost, "{}", listed.message().replace("items", ""));
    assert!(add_list(quoted).message().ends_with(" items"));
}

#[test]
fn an_empty_list_of_incomplete_tables_changes_nothing() {
    assert_eq!(append_incomplete_tables(error!(PeerLost, "cause"), [].into_iter()), error!(PeerLost, "cause"));
}

#[cfg(feature = "std")]
#[test]
fn io_errors_convert() {
    assert_eq!(Error::from(std::io::Error::other("disk is full")), error!(Io, "disk is full"));
    assert_eq!(Error::from(std::io::Error::other(error!(Corrupt, "bad header"))), error!(Corrupt, "bad header"));
}

#[test]
fn ftrl_is_available_with_its_feature() {
    let result = embersync_core::optim::Optimizer::from(embersync_core::optim::Ftrl::default()).check();
    let expected = if cfg!(feature = "ftrl") { Ok(()) } else { Err(error!(Invalid, "Ftrl needs the feature ftrl")) };
    assert_eq!(result, expected);
}
