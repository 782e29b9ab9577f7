//! Prints the digests of the training, to compare this processor's SIMD code with another's.

fn main() -> embersync_core::Result<()> {
    println!("level: {:?}", embersync_core::Level::baseline());
    embersync_training::train_locally(|name, dim, [initial_digest, final_digest]| {
        println!("{name} at width {dim}: {initial_digest:x} to {final_digest:x}");
    })
}
