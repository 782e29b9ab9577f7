//! A microcontroller that serves the only shard of a host worker's table.
//!
//! On the host, run `embersync bridge DEVICE --bind 127.0.0.1:7700`, and a worker with
//! `EMBERSYNC_SERVER=127.0.0.1:7700`.

#![no_std]
#![no_main]

use core::mem::ManuallyDrop;

use embersync_core::Result;
use embersync_core::memory::Arena;
use embersync_core::optim::{Adam, Optimizer};
use embersync_core::scheduler::Greeting;
use embersync_core::server::{Limits, Server, ServerConfig};
use embersync_core::table::TableSpec;
use embersync_core::wire::serve;
use platform::SerialLink;
use static_cell::ConstStaticCell;

const LIMITS: Limits = Limits { tables: 1, ids: 32, rows: 256, quota: 4096, readers: 0 };
const CONFIG: ServerConfig<'_> = ServerConfig { lends: false, ..ServerConfig::new(LIMITS) };
/// The table for which memory is reserved. The worker may declare any table that needs no more.
const LARGEST_TABLE: TableSpec = TableSpec::hashed(8).with_optimizer(Optimizer::Adam(Adam::DEFAULT), 0.0);
const STORAGE_BYTES: usize = CONFIG.storage_bytes(&[LARGEST_TABLE]);

static STORAGE: ConstStaticCell<Arena<STORAGE_BYTES>> = ConstStaticCell::new(Arena::EMPTY);

fn run_server(link: &mut SerialLink) -> Result<()> {
    // Static storage is never freed, so this omits the drop code from the flash.
    let server = &mut *ManuallyDrop::new(Server::new(CONFIG, STORAGE.take().memory())?);
    while Greeting::receive(link)?.is_none() {
        platform::idle(link)?;
    }
    while !server.is_finished() {
        link.poll(platform::now())?;
        if !serve(server, 0, link)? {
            platform::sleep();
        }
    }
    defmt::info!("finished after {=u64} steps", server.totals().steps);
    Ok(())
}

#[cortex_m_rt::entry]
fn main() -> ! {
    defmt::info!("rows, history and staging: {=usize} bytes", const { STORAGE_BYTES - CONFIG.storage_bytes(&[]) });
    platform::exit(&platform::run_with_link(run_server))
}
