//! The flash and RAM usage of the images.

use std::process::Command;

use embersync::{Adam, Init, Result, TableSpec};
use embersync_training::DIM;

use crate::emulator::{Emulator, UART, get_image_path};
use crate::{connect_worker, new_environment, run_for_output_lines, train_step};

const MAX_FLASH_BYTES: usize = 60 << 10;
const MAX_RAM_BYTES: usize = 10 << 10;

/// Returns the bytes of flash and of static RAM of the image `name`.
fn read_sizes(name: &str) -> (usize, usize) {
    let table = run_for_output_lines(Command::new("size").arg(get_image_path(name)));
    let [text, data, bss]: [usize; 3] =
        std::array::from_fn(|column| table[1].split_whitespace().nth(column).unwrap().parse().unwrap());
    (text + data, data + bss)
}

#[test]
#[ignore = "needs tests/firmware/run"]
fn the_small_server_is_within_its_size_limits() -> Result<()> {
    let (flash, static_ram) = read_sizes("worker");
    println!("worker: {flash} bytes of flash; {static_ram} of static RAM");
    measure_server("server")?;
    let (flash, ram) = measure_server("small-server")?;
    assert!(
        flash <= MAX_FLASH_BYTES && ram <= MAX_RAM_BYTES,
        "the limits are {MAX_FLASH_BYTES} and {MAX_RAM_BYTES} bytes"
    );
    Ok(())
}

/// Returns the bytes of flash of the server image `name`, and of RAM excluding rows, history and staging. The stack is
/// measured over pulls, steps, assignments, listing, saving, loading, a rejection and a failure.
fn measure_server(name: &str) -> Result<(usize, usize)> {
    let environment = new_environment();
    let mut emulator = Emulator::start(&environment, name);
    let (_bridge, job) = connect_worker(&environment, UART)?;
    let table = job.table("t", TableSpec::hashed(DIM).init(Init::Normal { mean: 0.0, std: 0.1 }))?;
    table.assign(&[1], &[0.5; DIM])?;
    table.set_optimizer(Adam { weight_decay: 0.1, ..Adam::default() }, 0.1)?;
    job.table("another", TableSpec::hashed(1)).map(drop).unwrap_err();
    table.assign_with_state(&[2], &[0.5; 3 * DIM])?;
    let digest = table.digest()?;
    let snapshot = job.snapshot(&table)?;
    table.push(&[1], &[1.0; DIM])?;
    job.step()?;
    job.restore(&table, &job.snapshot(&table)?)?;
    job.restore(&table, &snapshot)?;
    assert_eq!(table.digest()?, digest);
    for step in 0..20 {
        train_step(&job, &table, step)?;
    }
    table.pull_with_state(&[20], &mut [0.0; 3 * DIM])?;
    job.fail(table.assign(&Vec::from_iter(0..300), &[0.0; 300 * DIM]).unwrap_err());
    let log = emulator.wait_for_exit_code(1);

    let ((flash, static_ram), stack) = (read_sizes(name), log.find_number("stack: "));
    let payload = log.find_number("rows, history and staging: ");
    let ram = static_ram - payload + stack;
    println!(
        "{name}: {flash} bytes of flash; {ram} of RAM, with {stack} of stack, \
         beside {payload} of rows, history and staging"
    );
    Ok((flash, ram))
}
