//! Core's `StreamLink`, on virtual time and a byte stream with injected faults.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::time::Duration;

use embersync_core::link::{Hello, Link, Settings, Side, StreamLink, compute_record_size};
use embersync_core::memory::{ALIGN, Memory};
use embersync_core::time::{Now, Timeouts};
use embersync_core::{Error, ErrorKind, error};
use embersync_tests::random::Random;

use crate::memory_stream::{SimulatedLink, SimulatedStream, create_connection, create_link};
use crate::support::make_frame;

const SERIAL_SETTINGS: [Settings; 2] = [Settings::new(Side::Calling, 1), Settings::new(Side::Answering, 2)];
const SECOND: Duration = Duration::from_secs(1);

fn create_links([client, server]: [SimulatedStream; 2], settings: [Settings; 2]) -> [SimulatedLink; 2] {
    [create_link(client, settings[0]), create_link(server, settings[1])]
}

fn pump_links(links: &mut [SimulatedLink; 2]) {
    (0..3).for_each(|_| links.iter_mut().for_each(SimulatedLink::pump));
}

/// Polls `link` at each deadline that it returns until it fails. Returns the time of the failure and its cause.
fn poll_until_failure(link: &mut SimulatedLink, mut now: Now) -> (Now, Error) {
    loop {
        match link.poll(now) {
            Ok(next) => {
                assert!(next > now && next < 1000 * SECOND);
                now = next;
            }
            Err(cause) => return (now, cause),
        }
    }
}

/// Runs the random schedule `seed` of sends, late releases, fragmentation and disconnects. Returns the disconnect
/// count.
fn run_schedule(seed: u64) -> usize {
    let random = &mut Random(seed);
    let mut next_below = |bound: usize| random.next_below(bound as u64) as usize;
    let settings = SERIAL_SETTINGS.map(|settings| {
        let max_extra_len = [1, 300, 40_000][seed as usize % 10 / 4];
        let (max_frame, max_extra_window) = (256 + next_below(max_extra_len), 1 << next_below(18));
        let window = compute_record_size(max_frame) + next_below(max_extra_window);
        Settings {
            max_frame,
            window,
            checksum: max_extra_len < 1000 && next_below(4) == 0,
            resumable: true,
            ..settings
        }
    });
    let max_frame = settings[0].max_frame.min(settings[1].max_frame);
    let (mut connection, streams) = create_connection(max_frame / 8 + next_below(8 * max_frame), 1);
    let (mut links, mut new_streams) = (create_links(streams, settings), [None, None]);
    let mut expected = [VecDeque::new(), VecDeque::new()];
    let (mut now, mut unsent_counts, mut disconnect_count, mut is_closed) = (Now::ZERO, [40, 40], 0, [false; 2]);

    for _ in 0..1_000_000 {
        let (side, scale) = (next_below(2), 1 << next_below(18));
        connection.borrow_mut().max_chunk_len = 1 + next_below(scale);
        let link = &mut links[side];
        match next_below(100) {
            0 if !connection.borrow().is_disconnected && disconnect_count < 12 => {
                // Bytes in flight are lost, and each endpoint detects the disconnect independently.
                connection.borrow_mut().is_disconnected = true;
                connection.borrow_mut().bytes.iter_mut().for_each(|bytes| bytes.truncate(next_below(bytes.len() + 1)));
                let capacity = connection.borrow().capacity;
                let streams;
                (connection, streams) = create_connection(capacity, 1);
                (new_streams, disconnect_count) = (streams.map(Some), disconnect_count + 1);
            }
            0..10 => new_streams[side].take().into_iter().for_each(|stream| link.resume(stream)),
            10..40 if unsent_counts[side] > 0 && link.is_open() => {
                let reserved_len = [next_below(20), max_frame, next_below(max_frame + 1)][next_below(3)];
                let frame =
                    make_frame(unsent_counts[side], reserved_len - next_below(2) * next_below(reserved_len + 1));
                if let Some(buffer) = link.reserve(reserved_len).unwrap() {
                    buffer[..frame.len()].copy_from_slice(&frame);
                    // A driver thread may pump between `reserve` and `commit`.
                    (0..next_below(2)).for_each(|_| link.pump());
                    link.commit(frame.len());
                    expected[1 - side].push_back(frame);
                    unsent_counts[side] -= 1;
                }
            }
            10..40 if side == 0 && unsent_counts == [0, 0] && expected[0].is_empty() => {
                link.close(&error!(Closed, "done"))
            }
            40..70 => match link.peek() {
                Ok(Some(frame)) => {
                    assert!(Some(frame) == expected[side].front().map(Vec::as_slice), "seed {seed}");
                    if next_below(3) == 0 {
                        link.release();
                        expected[side].pop_front();
                    }
                }
                Ok(None) => {}
                Err(cause) => {
                    assert_eq!((cause, expected[side].len()), (error!(Closed, "done"), 0), "seed {seed}");
                    is_closed[side] = true;
                }
            },
            70..85 => drop(link.flush()),
            _ => {
                now += Duration::from_millis(next_below(20) as u64);
                drop(link.poll(now));
            }
        }
        if is_closed == [true; 2] {
            return disconnect_count;
        }
    }
    panic!("seed {seed} did not terminate");
}

#[test]
fn every_frame_arrives_exactly_once_under_random_schedules() {
    assert!((0..400).map(run_schedule).sum::<usize>() > 2000);
}

#[test]
fn frame_numbers_may_wrap() {
    let settings = SERIAL_SETTINGS.map(|settings| Settings { window: 1 << 20, checksum: false, ..settings });
    let mut links = create_links(create_connection(usize::MAX, usize::MAX).1, settings);
    let (mut sent_count, mut received_count) = (0u32, 0u32);
    pump_links(&mut links);
    while received_count < 150_000 {
        while links[0].send(&sent_count.to_le_bytes()).unwrap() {
            sent_count += 1;
        }
        assert!(sent_count > received_count);
        while let Some(frame) = links[1].peek().unwrap() {
            assert_eq!(frame, received_count.to_le_bytes());
            links[1].release();
            received_count += 1;
        }
    }
}

/// Sends two frames and a heartbeat, applies `corrupt_bytes` to their bytes, and sends four more heartbeats. Returns
/// the received frames and the links.
fn transfer_with_corruption(
    settings: [Settings; 2],
    corrupt_bytes: impl FnOnce(&mut VecDeque<u8>),
) -> (Vec<Vec<u8>>, [SimulatedLink; 2]) {
    let (connection, streams) = create_connection(usize::MAX, 7);
    let mut links = create_links(streams, settings);
    pump_links(&mut links);
    assert!(links[0].send(&make_frame(0, 21)).unwrap() && links[0].send(&make_frame(1, 8)).unwrap());
    links[0].poll(Now::ZERO).unwrap();
    assert_eq!(connection.borrow().bytes[0].len(), TRANSFER_BYTES);
    corrupt_bytes(&mut connection.borrow_mut().bytes[0]);
    (1..5).for_each(|second| drop(links[0].poll(second * SECOND)));
    let mut frames = Vec::new();
    while let Ok(Some(frame)) = links[1].peek() {
        frames.push(frame.to_vec());
        links[1].release();
    }
    pump_links(&mut links);
    (frames, links)
}

const TRANSFER_BYTES: usize = 40 + 24 + 16;

fn assert_corruption_is_reported(corrupt_bytes: impl FnOnce(&mut VecDeque<u8>)) {
    // Checksums are enabled if either endpoint requests them.
    let (frames, links) = transfer_with_corruption(
        [SERIAL_SETTINGS[0], Settings { checksum: false, ..SERIAL_SETTINGS[1] }],
        corrupt_bytes,
    );
    assert!([make_frame(0, 21), make_frame(1, 8)].starts_with(&frames));
    assert_eq!(links.map(|link| link.check().map_err(|cause| cause.kind())), [Err(ErrorKind::Corrupt); 2]);
}

#[test]
fn flipped_bit_or_lost_byte_range_fails_both_endpoints() {
    for bit in 0..8 * TRANSFER_BYTES {
        assert_corruption_is_reported(|bytes| bytes[bit / 8] ^= 1 << (bit % 8));
    }
    for range in (0..64).flat_map(|start| (start + 1..=64).map(move |stop| start..stop)) {
        assert_corruption_is_reported(|bytes| drop(bytes.drain(range)));
    }
}

#[test]
fn corruption_without_checksums_never_panics() {
    let settings = SERIAL_SETTINGS.map(|settings| Settings { checksum: false, ..settings });
    let rejected_seeds = (0..5000).filter(|seed| {
        let random = &mut Random(*seed);
        let (frames, links) = transfer_with_corruption(settings, |bytes| {
            for _ in 0..1 + random.next_below(3) {
                bytes[random.next_below(TRANSFER_BYTES as u64) as usize] =
                    (random.next_u64() as u8) >> random.next_below(8);
            }
        });
        assert!(frames.iter().all(|frame| frame.len() <= 256));
        links[1].check().is_err()
    });
    assert!(rejected_seeds.count() > 2000);
}

#[test]
fn frame_may_stay_unreleased_for_an_hour_with_a_full_window() {
    let mut links = create_links(create_connection(64, 16).1, SERIAL_SETTINGS);
    pump_links(&mut links);
    let sent_count = (0..).take_while(|frame_index| links[0].send(&make_frame(*frame_index, 256)).unwrap()).count();
    for second in 0..3600 {
        links.iter_mut().for_each(|link| assert!(link.poll(second * SECOND).is_ok()));
    }
    for frame_index in 0..sent_count {
        assert_eq!(links[1].peek().unwrap().unwrap(), make_frame(frame_index, 256));
        links[1].release();
    }
    assert_eq!(sent_count, 2);
}

#[test]
fn unresponsive_peer_fails_the_link_within_the_heartbeat_timeout() {
    let mut links = create_links(create_connection(usize::MAX, usize::MAX).1, SERIAL_SETTINGS);
    pump_links(&mut links);
    links[1].poll(Now::ZERO).unwrap();
    // The worst case: the last byte arrives just after a poll.
    assert!(links[0].send(b"last").unwrap() && links[0].flush().unwrap() && links[1].peek().unwrap().is_some());
    let (failure_time, cause) = poll_until_failure(&mut links[1], SECOND);
    assert_eq!((failure_time, cause.kind()), (Timeouts::DEFAULT.heartbeat, ErrorKind::PeerLost));
    assert_eq!(links[1].peek(), Err(cause));
}

#[test]
fn missing_hello_times_out() {
    let [mut client, _server] = create_links(create_connection(64, 64).1, SERIAL_SETTINGS);
    assert_eq!(poll_until_failure(&mut client, Now::ZERO).0, Timeouts::DEFAULT.fail / 10 * 9);
}

#[test]
fn link_survives_suspension_of_both_endpoints() {
    let mut links = create_links(create_connection(usize::MAX, usize::MAX).1, SERIAL_SETTINGS);
    for now in [0, 0, 0, 1, 1, 5000, 5000, 5001].map(|seconds| seconds * SECOND) {
        links.iter_mut().for_each(|link| assert!(link.poll(now).is_ok()));
    }
}

#[test]
fn client_may_start_first_on_a_lossy_serial_port() {
    let (connection, streams) = create_connection(usize::MAX, 5);
    let mut links = create_links(streams, SERIAL_SETTINGS);
    (0..30).for_each(|second| drop(links[0].poll(second * SECOND)));
    // The host opens the serial port in the middle of a hello, and then reads many repeated hellos.
    drop(connection.borrow_mut().bytes[0].drain(..21));
    (0..5).for_each(|_| pump_links(&mut links));
    assert!(links[0].send(b"up").unwrap() && links[0].flush().unwrap());
    assert_eq!(links[1].peek(), Ok(Some(&b"up"[..])));
}

#[test]
fn restarted_client_is_detected_even_with_the_same_incarnation() {
    let (connection, streams) = create_connection(usize::MAX, usize::MAX);
    let mut links = create_links(streams, SERIAL_SETTINGS);
    pump_links(&mut links);
    let (new_connection, [stream, _]) = create_connection(usize::MAX, usize::MAX);
    create_link(stream, SERIAL_SETTINGS[0]).pump();
    connection.borrow_mut().bytes[0].append(&mut new_connection.borrow_mut().bytes[0]);
    assert_eq!(links[1].peek(), Err(error!(PeerLost, "one end of the link was restarted")));
}

#[test]
fn restarted_peer_cannot_resume() {
    let settings = SERIAL_SETTINGS.map(|settings| Settings { resumable: true, ..settings });
    for restarted in 0..2 {
        let mut links = create_links(create_connection(999, 999).1, settings);
        pump_links(&mut links);
        let [resumed_stream, new_stream] = create_connection(999, 999).1;
        links[1 - restarted].resume(resumed_stream);
        links[restarted] = create_link(new_stream, Settings { incarnation: 3, ..settings[restarted] });
        pump_links(&mut links);
        assert_eq!(links[1 - restarted].check(), Err(error!(PeerLost, "one end of the link was restarted")));
    }
}

#[test]
fn disconnect_fails_a_link_that_is_not_resumable() {
    let (connection, streams) = create_connection(999, 999);
    let mut links = create_links(streams, SERIAL_SETTINGS);
    pump_links(&mut links);
    connection.borrow_mut().is_disconnected = true;
    assert_eq!(links[0].peek(), Err(error!(PeerLost, "the connection broke")));
}

#[test]
fn hello_with_another_protocol_version_is_reported() {
    let mut bytes = SERIAL_SETTINGS[0].hello().encode().to_vec();
    assert_eq!(Hello::decode(&bytes), Ok(SERIAL_SETTINGS[0].hello()));
    bytes[4] = 9;
    bytes.extend(b"unknown trailing data");
    assert_eq!(Hello::decode(&bytes), Err(error!(Incompatible, "protocol version is 1 here and 9 at the peer")));
}

#[test]
fn storage_bytes_is_the_exact_memory_requirement() {
    const BYTES: usize = SERIAL_SETTINGS[0].storage_bytes();
    let mut bytes = [MaybeUninit::uninit(); BYTES + ALIGN];
    let start = bytes.as_ptr().align_offset(ALIGN);
    for (len, fits) in [(BYTES, true), (BYTES - 1, false)] {
        let [stream, _] = create_connection(1, 1).1;
        assert_eq!(
            StreamLink::new(stream, SERIAL_SETTINGS[0], &mut Memory::lent(&mut bytes[start..][..len])).is_ok(),
            fits
        );
    }
}
