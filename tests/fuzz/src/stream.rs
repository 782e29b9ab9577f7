//! Fuzzes a stream link with arbitrary bytes, split at any offset and interleaved with any of its calls.

#![no_main]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::time::Duration;

use embedded_io::{ErrorKind, ErrorType, Read, ReadReady, Write, WriteReady};
use embersync_core::link::{Link, Settings, Side, StreamLink, compute_record_size};
use embersync_core::memory::Memory;
use libfuzzer_sys::arbitrary::{Result, Unstructured};

/// Reads from the first queue, and writes to the second while that holds fewer than 600 bytes.
#[derive(Clone, Copy)]
struct Pipe<'q>(&'q RefCell<VecDeque<u8>>, &'q RefCell<VecDeque<u8>>);

impl ErrorType for Pipe<'_> {
    type Error = ErrorKind;
}

impl ReadReady for Pipe<'_> {
    fn read_ready(&mut self) -> Result<bool, ErrorKind> {
        Ok(!self.0.borrow().is_empty())
    }
}

impl Read for Pipe<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ErrorKind> {
        assert!(!buffer.is_empty(), "the link read into an empty buffer");
        std::io::Read::read(&mut *self.0.borrow_mut(), buffer).map_err(|_| ErrorKind::Other)
    }
}

impl WriteReady for Pipe<'_> {
    fn write_ready(&mut self) -> Result<bool, ErrorKind> {
        Ok(self.1.borrow().len() < 600)
    }
}

impl Write for Pipe<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<usize, ErrorKind> {
        let len = bytes.len().min(100);
        self.1.borrow_mut().extend(&bytes[..len]);
        Ok(len)
    }

    fn flush(&mut self) -> Result<(), ErrorKind> {
        Ok(())
    }
}

/// A real peer supplies valid records and checksums, which a fuzzer could not generate. `input` determines when their
/// bytes arrive, and which bytes are inserted or modified.
fn fuzz_link(input: &mut Unstructured<'_>) -> Result<()> {
    let [from_peer, to_link, to_peer] = [(); 3].map(|()| RefCell::new(VecDeque::new()));
    let pipes = [Pipe(&to_link, &to_peer), Pipe(&to_peer, &from_peer)];
    let (window, checksum) = (compute_record_size(256) + input.int_in_range(0..=1000)?, input.ratio(1, 4)?);
    let sides = if input.arbitrary()? { [Side::Calling, Side::Answering] } else { [Side::Answering, Side::Calling] };
    let mut bytes = [MaybeUninit::uninit(); 8192];
    let mut memory = Memory::lent(&mut bytes);
    let mut links = [0, 1].map(|endpoint| {
        let settings = Settings { window, checksum, resumable: true, ..Settings::new(sides[endpoint], 7) };
        StreamLink::new(pipes[endpoint], settings, &mut memory).unwrap()
    });
    let (mut now, mut is_corrupted, mut expected) = (Duration::ZERO, false, [VecDeque::new(), VecDeque::new()]);

    while !input.is_empty() {
        let (action, amount) = input.arbitrary::<(u8, u8)>()?;
        let (endpoint, len) = (usize::from(action & 1), usize::from(amount) + 1);
        match action >> 1 & 15 {
            0..3 => {
                let byte_count = (4 * len).min(from_peer.borrow().len());
                to_link.borrow_mut().extend(from_peer.borrow_mut().drain(..byte_count));
            }
            3..6 => {
                let frame: Vec<u8> = (0..len).map(|index| index as u8 ^ action).collect();
                if links[endpoint].send(&frame) == Ok(true) {
                    expected[1 - endpoint].push_back(frame);
                }
            }
            6..9 => {
                if let Ok(Some(frame)) = links[endpoint].peek() {
                    assert!(frame.len() <= 256 && frame.as_ptr().addr() % 8 == 0);
                    assert!(expected[endpoint].pop_front().as_deref() == Some(frame) || is_corrupted);
                    links[endpoint].release();
                }
            }
            9..11 => links[endpoint].pump(),
            11 => {
                now += Duration::from_millis(8 * len as u64);
                drop(links[endpoint].poll(now));
            }
            12 => {
                [&from_peer, &to_link, &to_peer].iter().for_each(|queue| queue.borrow_mut().clear());
                links.iter_mut().zip(pipes).for_each(|(link, pipe)| link.resume(pipe));
            }
            13 if amount == 0 => links[endpoint].close(&embersync_core::error!(Closed, "done")),
            13 => {
                is_corrupted = true;
                to_link.borrow_mut().extend(input.bytes(len.min(input.len()))?);
            }
            _ => {
                if let Some(byte) = from_peer.borrow_mut().get_mut(len - 1) {
                    (*byte, is_corrupted) = (input.arbitrary()?, true);
                }
            }
        }
        let reports_corruption = |link: &StreamLink<_, _>| {
            link.check().is_err_and(|cause| cause.kind() == embersync_core::ErrorKind::Corrupt)
        };
        assert!(
            is_corrupted || !links.iter().any(reports_corruption),
            "a link reported corruption in an unmodified stream"
        );
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = fuzz_link(&mut Unstructured::new(bytes));
});
