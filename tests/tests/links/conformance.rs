//! The conformance suite for `Link`. One thread drives both endpoints, so a blocking call would hang the test.

use embersync::net::{Options, TransportKind};
use embersync_core::link::{Link, MemoryLink, Settings, Side};
use embersync_core::{Error, ErrorKind, error};

use crate::memory_stream::{create_connection, create_link};
use crate::support::{connect_pair, make_frame, make_options, wait_until};

const MAX_FRAME: usize = 1000;
const WINDOW: usize = 4096;

struct LinkPair {
    client: Box<dyn Link>,
    server: Box<dyn Link>,
}

impl LinkPair {
    fn new<L: Link + 'static>((client, server): (L, L)) -> Self {
        Self { client: Box::new(client), server: Box::new(server) }
    }

    /// Performs pending I/O for links that have no background thread.
    fn pump_links(&mut self) {
        let _ = (self.client.flush(), self.server.flush());
    }

    fn send_frame(&mut self, frame: &[u8]) {
        wait_until(|| {
            self.pump_links();
            self.client.send(frame).unwrap().then_some(())
        });
    }

    fn peek_frame(&mut self) -> Result<Vec<u8>, Error> {
        wait_until(|| {
            self.pump_links();
            self.server.peek().map(|frame| frame.map(Vec::from)).transpose()
        })
    }

    fn receive_frame(&mut self) -> Result<Vec<u8>, Error> {
        self.peek_frame().inspect(|_| self.server.release())
    }
}

fn frames_of_every_length_arrive_intact_and_aligned(mut pair: LinkPair) {
    assert_eq!((pair.client.max_frame(), pair.server.max_frame()), (MAX_FRAME, MAX_FRAME));
    for len in (0..70).chain([255, 256, 257]).chain(MAX_FRAME - 9..=MAX_FRAME) {
        wait_until(|| {
            pair.pump_links();
            let buffer = pair.client.reserve(len).unwrap()?;
            assert_eq!((buffer.len(), buffer.as_ptr().addr() % 8), (len, 0));
            buffer.copy_from_slice(&make_frame(len, len));
            pair.client.commit(len);
            Some(())
        });
        assert_eq!(pair.peek_frame().unwrap(), make_frame(len, len));
        assert_eq!(pair.server.peek().unwrap().unwrap().as_ptr().addr() % 8, 0);
        pair.server.release();
    }
    assert_eq!(pair.server.peek(), Ok(None));
}

fn peek_returns_the_same_frame_until_release(mut pair: LinkPair) {
    pair.server.release();
    pair.send_frame(b"first");
    pair.send_frame(b"second");
    assert_eq!([pair.peek_frame(), pair.peek_frame(), pair.receive_frame()], [(); 3].map(|()| Ok(b"first".to_vec())));
    assert_eq!(pair.receive_frame().unwrap(), b"second");
}

fn reservation_may_be_truncated_or_discarded(mut pair: LinkPair) {
    pair.client.commit(0);
    pair.client.reserve(MAX_FRAME).unwrap().unwrap().fill(1);
    pair.client.reserve(500).unwrap().unwrap()[..3].copy_from_slice(b"abc");
    pair.client.commit(3);
    pair.client.commit(3);
    pair.send_frame(b"next");
    assert_eq!([pair.receive_frame().unwrap(), pair.receive_frame().unwrap()], [&b"abc"[..], b"next"]);
}

fn oversized_frame_is_rejected_and_the_link_stays_usable(mut pair: LinkPair) {
    for len in [MAX_FRAME + 1, usize::MAX] {
        assert_eq!(pair.client.reserve(len).unwrap_err().kind(), ErrorKind::Invalid);
    }
    pair.send_frame(b"fine");
    assert_eq!(pair.receive_frame().unwrap(), b"fine");
}

fn unreleased_frame_blocks_only_its_direction(mut pair: LinkPair) {
    pair.send_frame(&make_frame(0, 900));
    pair.peek_frame().unwrap();
    let sent_count = (1..100)
        .find(|frame_index| !pair.client.send(&make_frame(*frame_index, 900)).unwrap())
        .expect("the window never filled");
    assert!(sent_count * 900 <= WINDOW);

    let mut reversed = LinkPair { client: pair.server, server: pair.client };
    reversed.send_frame(b"reply");
    assert_eq!(reversed.receive_frame().unwrap(), b"reply");

    let mut pair = LinkPair { client: reversed.server, server: reversed.client };
    (0..sent_count).for_each(|frame_index| assert_eq!(pair.receive_frame().unwrap(), make_frame(frame_index, 900)));
    pair.send_frame(&make_frame(sent_count, MAX_FRAME));
    assert_eq!(pair.receive_frame().unwrap(), make_frame(sent_count, MAX_FRAME));
}

fn full_duplex_traffic_survives_buffer_wraparound(pair: LinkPair) {
    const FRAME_COUNT: usize = 300;
    let make_numbered_frame = |frame_index: usize| make_frame(frame_index, frame_index * 7919 % (MAX_FRAME + 1));
    let mut pair = [(pair.client, 0, 0), (pair.server, 0, 0)];
    while pair.iter().any(|(_, _, received_count)| *received_count < FRAME_COUNT) {
        wait_until(|| {
            let mut has_progress = false;
            for (link, sent_count, received_count) in &mut pair {
                while *sent_count < FRAME_COUNT && link.reserve(MAX_FRAME).unwrap().is_some() {
                    assert!(link.send(&make_numbered_frame(*sent_count)).unwrap());
                    *sent_count += 1;
                }
                link.flush().unwrap();
                if let Some(frame_bytes) = link.peek().unwrap() {
                    assert_eq!(frame_bytes, make_numbered_frame(*received_count));
                    link.release();
                    (*received_count, has_progress) = (*received_count + 1, true);
                }
            }
            has_progress.then_some(())
        });
    }
}

fn graceful_close_is_reported_after_earlier_frames(mut pair: LinkPair) {
    let cause = error!(Closed, "all done");
    (0..3).for_each(|frame_index| pair.send_frame(&make_frame(frame_index, 300)));
    pair.client.close(&cause);
    assert_eq!(pair.client.reserve(8), Err(cause.clone()));
    (0..3).for_each(|frame_index| assert_eq!(pair.receive_frame().unwrap(), make_frame(frame_index, 300)));
    assert_eq!(pair.peek_frame(), Err(cause.clone()));
    assert_eq!((pair.server.flush(), pair.server.reserve(8)), (Ok(true), Err(cause)));
}

fn first_close_cause_reaches_the_peer_and_persists(mut pair: LinkPair) {
    let cause = error!(Full, "table `größe` is full");
    pair.client.close(&cause);
    pair.client.close(&error!(Io, "second cause"));
    assert_eq!(pair.peek_frame(), Err(cause.clone()));
    for link in [&mut pair.client, &mut pair.server] {
        assert_eq!(
            [link.flush().err(), link.peek().err(), link.reserve(8).err()],
            [(); 3].map(|()| Some(cause.clone()))
        );
    }
}

fn connect_over(kind: TransportKind) -> LinkPair {
    let (client, server) = connect_pair(Options { max_frame: MAX_FRAME, window: WINDOW, ..make_options(kind) });
    assert_eq!((client.transport_kind(), server.transport_kind()), (kind, kind));
    LinkPair::new((client, server))
}

fn create_single_byte_stream_pair() -> LinkPair {
    let (_, [client, server]) = create_connection(1, 1);
    let create_settings = |side| Settings { max_frame: MAX_FRAME, window: WINDOW, ..Settings::new(side, 1) };
    let (mut client, mut server) =
        (create_link(client, create_settings(Side::Calling)), create_link(server, create_settings(Side::Answering)));
    while !client.is_open() {
        client.pump();
        server.pump();
    }
    LinkPair::new((client, server))
}

macro_rules! conformance_suite {
    ($($kind:ident => $pair:expr,)*) => {$(
        mod $kind {
            use super::*;
            conformance_suite!($pair;
                frames_of_every_length_arrive_intact_and_aligned
                peek_returns_the_same_frame_until_release
                reservation_may_be_truncated_or_discarded
                oversized_frame_is_rejected_and_the_link_stays_usable
                unreleased_frame_blocks_only_its_direction
                full_duplex_traffic_survives_buffer_wraparound
                graceful_close_is_reported_after_earlier_frames
                first_close_cause_reaches_the_peer_and_persists
            );
        }
    )*};
    ($pair:expr; $($test:ident)*) => {$(
        #[test]
        fn $test() {
            super::$test($pair);
        }
    )*};
}

conformance_suite! {
    memory => LinkPair::new(MemoryLink::pair(MAX_FRAME, 4)),
    tcp => connect_over(TransportKind::Tcp),
    tls => connect_over(TransportKind::Tls),
    shm => connect_over(TransportKind::Shm),
    byte_stream => create_single_byte_stream_pair(),
}
