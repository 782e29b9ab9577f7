//! Fuzzes the decoders, and a server that receives arbitrary frames from two workers and a reader.

#![no_main]

use embersync_core::link::{Link, MemoryLink};
use embersync_core::memory::{Heap, Memory};
use embersync_core::message::Request;
use embersync_core::optim::{Adam, Ftrl};
use embersync_core::server::{Limits, Mode, Server, ServerConfig};
use embersync_core::table::TableSpec;
use embersync_core::wire::{LinkPort, decode_reply, decode_request, serve};
use embersync_core::worker::Port;
use libfuzzer_sys::arbitrary::{Result, Unstructured};

fn fuzz_server(input: &mut Unstructured<'_>) -> Result<()> {
    let limits = Limits { tables: 4, ids: 64, rows: 64, quota: 4096, readers: 1 };
    let (workers, mode) = (input.int_in_range(1..=2)?, *input.choose(&[Mode::Synchronous, Mode::Asynchronous])?);
    let config = ServerConfig { workers, mode, servers: input.int_in_range(1..=2)?, ..ServerConfig::new(limits) };
    let mut server = Server::new(config, Memory::growable(Heap::new(16 << 20))).unwrap();
    let mut links: Vec<_> = (0..=server.open_reader().unwrap()).map(|_| MemoryLink::pair(256, 4)).collect();

    // Declaring tables first lets short inputs reach the step logic.
    let specs =
        [TableSpec::hashed(2).optimizer(Adam::default(), 0.1), TableSpec::ranged(9, 1).optimizer(Ftrl::default(), 0.1)];
    for (client_link, _) in &mut links[..workers] {
        for (name, spec) in ["a", "b"].into_iter().zip(specs) {
            assert!(LinkPort(&mut *client_link).send(&Request::Declare { name, spec: Some(spec) }).unwrap());
        }
    }

    let mut is_open = vec![true; links.len()];
    while !input.is_empty() {
        let (peer, len) = (input.choose_index(links.len())?, input.arbitrary::<u8>()?);
        let frame = input.bytes(input.len().min(len.into()))?;
        let mut words = [0u64; 32];
        let aligned = &mut bytemuck::bytes_of_mut(&mut words)[..frame.len()];
        aligned.copy_from_slice(frame);
        let _ = (decode_request(aligned), decode_reply(aligned));

        let _ = links[peer].0.send(frame);
        for (peer, (client_link, server_link)) in links.iter_mut().enumerate() {
            is_open[peer] = is_open[peer] && serve(&mut server, peer, server_link).is_ok();
            while let Ok(Some(reply)) = client_link.peek() {
                decode_reply(reply).expect("the server sent a malformed reply");
                client_link.release();
            }
        }
        let _ = server.advance();
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = fuzz_server(&mut Unstructured::new(bytes));
});
