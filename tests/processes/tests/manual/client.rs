//! A worker implemented from `docs/protocol.md` and `docs/links.md` alone, with none of embersync's code.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::process::{SECRET, TestEnvironment};

const FRAME: u8 = 1;
const HEARTBEAT: u8 = 2;
const HELLO: u8 = 3;

fn compute_mac(key: &[u8], parts: &[&[u8]]) -> Vec<u8> {
    Hmac::<Sha256>::new_from_slice(key).unwrap().chain_update(parts.concat()).finalize().into_bytes().to_vec()
}

fn encode_words<const N: usize>(words: [u32; N]) -> Vec<u8> {
    words.map(u32::to_le_bytes).concat()
}

fn encode_floats<const N: usize>(values: [f32; N]) -> Vec<u8> {
    encode_words(values.map(f32::to_bits))
}

/// A link that is too short-lived to need heartbeats or to fill its window.
struct Link {
    socket: TcpStream,
    sent_count: u16,
    released_count: u16,
}

impl Link {
    fn open(address: &str) -> Self {
        let mut link = Self { socket: TcpStream::connect(address).unwrap(), sent_count: 0, released_count: 0 };
        link.socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let (key, link_id, nonce) = (compute_mac(SECRET.as_bytes(), &[b"tcp"]), [1; 8], [2; 32]);
        let offer = [b"EMBERTCP", &encode_words([1, 0])[..], &link_id, &nonce].concat();
        link.socket.write_all(&offer).unwrap();
        let challenge = link.read(56);
        let proof = compute_mac(&key, &[b"caller", &offer, &challenge]);
        link.socket.write_all(&proof).unwrap();
        let accepted = [0; 8];
        let expected_proof = compute_mac(&key, &[b"answerer", &offer, &challenge, &proof, &accepted]);
        assert_eq!(link.read(40), [&accepted, &expected_proof[..]].concat());

        let (version, max_frame, window, timeout) = (1, 4096, 1 << 16, 60_000);
        link.write_record(
            HELLO,
            &[b"EMBR", &encode_words([version, 7, 0, max_frame, window, timeout, 0])[..]].concat(),
        );
        assert!(link.read_record(HELLO).starts_with(b"EMBR"));
        link
    }

    fn read(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.socket.read_exact(&mut bytes).unwrap();
        bytes
    }

    fn write_record(&mut self, kind: u8, payload: &[u8]) {
        let mut padded = payload.to_vec();
        padded.resize(payload.len().next_multiple_of(8), 0);
        let compute_checksum = |bytes: &[u8]| if kind == HELLO { crc32fast::hash(bytes) } else { 0 };
        let counts = u32::from(self.sent_count) | u32::from(self.released_count) << 16;
        let header = encode_words([payload.len() as u32 | u32::from(kind) << 24, counts, compute_checksum(&padded)]);
        self.socket.write_all(&[&header[..], &encode_words([compute_checksum(&header)]), &padded].concat()).unwrap();
    }

    /// Skips heartbeats and returns the payload of the next record, which must be of `kind`.
    fn read_record(&mut self, kind: u8) -> Vec<u8> {
        let header = std::iter::repeat_with(|| self.read(16)).take(100).find(|header| header[3] != HEARTBEAT).unwrap();
        let len = u32::from_le_bytes([header[0], header[1], header[2], 0]) as usize;
        let payload = self.read(len.next_multiple_of(8))[..len].to_vec();
        assert_eq!(header[3], kind, "{}", String::from_utf8_lossy(&payload));
        payload
    }

    fn send(&mut self, parts: &[&[u8]]) {
        self.write_record(FRAME, &parts.concat());
        self.sent_count += 1;
    }

    fn receive(&mut self) -> Vec<u8> {
        self.released_count += 1;
        self.read_record(FRAME)
    }
}

fn encode_header(kind: u8, option: u8, [table, count, word]: [u32; 3]) -> Vec<u8> {
    encode_words([u32::from_le_bytes([kind, option, 0, 0]), table, count, word])
}

#[test]
fn worker_implemented_from_the_docs_trains() {
    let environment = TestEnvironment::new()
        .with_variable("EMBERSYNC_SECRET", SECRET)
        .with_variable("EMBERSYNC_HEARTBEAT_TIMEOUT", 60);
    let mut scheduler = environment.spawn("member scheduler --workers 1 --servers 1 --bind 127.0.0.1:0");
    let address = scheduler.wait_for_line("scheduler at ");
    let mut server = environment.spawn(&format!("member serve --scheduler {address}"));

    // Join as a worker of any rank. It accepts no connections, so its address is only a label.
    let mut scheduler_link = Link::open(&address);
    scheduler_link.send(&[&encode_words([1, u32::MAX, 0, 0, 0, 0, 0, 0]), b"client:0"]);
    let [_worker, entry, join_response] = [(); 3].map(|()| scheduler_link.receive());
    assert_eq!((&entry[..2], &join_response[..16]), (&[3, 1][..], &encode_words([4, 0, 1, 1])[..]));

    let mut link = Link::open(str::from_utf8(&entry[32..]).unwrap());
    link.send(&[&encode_words([7, 0]), &join_response[24..32], &[0; 8]]);

    // A hashed table of width 2, with initial weights of 1 and SGD.
    let settings =
        [encode_words([2]), vec![0, 0, 1, 0], vec![0; 16], encode_floats([1.0, 0.0, 0.0, 0.0, 0.0, 0.0])].concat();
    link.send(&[&encode_header(1, 1, [0; 3]), &settings, b"items"]);
    let declared = link.receive();
    assert_eq!((&declared[..12], &declared[24..]), (&encode_words([129, 0, 0])[..], &settings[..]));

    // A pull, a push for the same ids, a commit and the next pull.
    let (pull, ids) = (encode_header(2, 0, [0, 2, 0]), [7u64, 1 << 40].map(u64::to_le_bytes).concat());
    link.send(&[&pull, &ids]);
    link.send(&[&encode_header(3, 0, [0, 0, 0.5f32.to_bits()]), &encode_floats([1.0, 2.0, 3.0, 4.0])]);
    link.send(&[&encode_header(4, 0, [0; 3])]);
    link.send(&[&pull, &ids]);
    for rows in [[1.0; 4], [0.5, 0.0, -0.5, -1.0]] {
        assert_eq!(link.receive(), [encode_header(130, 0, [0, 2, 2]), encode_floats(rows)].concat());
    }

    link.send(&[&encode_header(10, 0, [0; 3])]);
    assert_eq!(link.receive(), encode_header(133, 0, [0; 3]));
    let finished = encode_words([5, 0, 0, 0, 0, 0, 0, 0]);
    scheduler_link.send(&[&finished]);
    assert_eq!(scheduler_link.receive(), finished);
    drop((link, scheduler_link));
    server.expect_success();
    scheduler.expect_success();
}
