//! The platform layer of the images: a clock, a sleep function, a link over a UART, and an exit function.
//!
//! Rewrite this crate for another microcontroller, where a HAL usually provides the clock and the UART.

#![no_std]

mod hardware;
mod memory_routines;

use core::panic::PanicInfo;

use defmt_semihosting as _;
use embersync_core::link::{Link, Settings, Side, StreamLink};
use embersync_core::memory::{Arena, Buffer};
use embersync_core::{Result, error};
pub use hardware::{Uart, now, sleep};
use static_cell::ConstStaticCell;

/// A link over the UART.
pub type SerialLink = StreamLink<Uart, Buffer<'static, u64>>;

/// Runs `job` on a link to `embersync bridge`, with 256-byte frames and checksums, and then closes the link with the
/// job's result. A second call panics.
pub fn run_with_link(job: impl FnOnce(&mut SerialLink) -> Result<()>) -> Result<()> {
    const SETTINGS: Settings = Settings::new(Side::Calling, 0);
    static STORAGE: ConstStaticCell<Arena<{ SETTINGS.storage_bytes() }>> = ConstStaticCell::new(Arena::EMPTY);
    let link = &mut StreamLink::new(Uart::start(), SETTINGS, &mut STORAGE.take().memory())?;
    let result = job(link);
    link.close(result.as_ref().err().unwrap_or(&error!(Closed, "the microcontroller has finished")));
    while !link.is_finished() {
        // The only error is the link's own termination.
        let _ = idle(link);
    }
    result
}

/// Sleeps until the next interrupt, and then polls `link`.
pub fn idle(link: &mut SerialLink) -> Result<()> {
    sleep();
    link.poll(now()).map(drop)
}

/// Logs `result` and stops the emulator. Real firmware would reset, or start the next job.
pub fn exit(result: &Result<()>) -> ! {
    defmt::info!("stack: {=usize} bytes", hardware::measure_peak_stack());
    if let Err(cause) = result {
        defmt::error!("{}", cause);
    }
    semihosting::process::exit(result.is_err().into())
}

/// The panic's message and location are not logged, which keeps their text out of the flash.
#[panic_handler]
fn panic(_: &PanicInfo<'_>) -> ! {
    defmt::error!("panicked");
    semihosting::process::exit(101)
}
