//! An image that tests core without a peer. Each module is also an example of its feature.

#![no_std]
#![no_main]

mod checkpoint;
mod groups;
mod network;
mod vectors;

use embersync_core::Result;

fn run_tests() -> Result<()> {
    vectors::test_vectors()?;
    groups::test_groups()?;
    network::test_network()?;
    checkpoint::test_checkpoints()?;
    embersync_training::train_locally(|name, dim, [initial_digest, final_digest]| {
        defmt::info!("{=str} at width {=usize}: {=u64:x} to {=u64:x}", name, dim, initial_digest, final_digest);
    })
}

#[cortex_m_rt::entry]
fn main() -> ! {
    platform::exit(&run_tests())
}
