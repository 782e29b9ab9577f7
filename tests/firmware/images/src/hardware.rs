//! The peripherals of the MPS2 AN386. Interrupts stay masked, and only wake the processor from `sleep`.

use core::ptr::with_exposed_provenance_mut;

use embedded_io::{ErrorType, Read, ReadReady, Write, WriteReady};
use embersync_core::time::Now;

const CLOCK_HZ: u32 = 25_000_000;
const BAUD: u32 = 115_200;
const TICKS_PER_SECOND: u32 = 100;

#[derive(Clone, Copy)]
#[repr(u32)]
enum Register {
    UartData = 0x4000_4000,
    UartState = 0x4000_4004,
    UartControl = 0x4000_4008,
    UartClearInterrupts = 0x4000_400c,
    UartDivider = 0x4000_4010,
    Ticks = 0x4002_8014,
    SysTickControl = 0xe000_e010,
    SysTickReload = 0xe000_e014,
    EnableInterrupts = 0xe000_e100,
    UnpendInterrupts = 0xe000_e280,
    InterruptControl = 0xe000_ed04,
}

const TX_BUFFER_FULL: u32 = 1 << 0;
const RX_BUFFER_FULL: u32 = 1 << 1;
/// The UART's receive and transmit interrupt bits, which are the same in the UART and in the interrupt controller.
const UART_INTERRUPTS: u32 = 0b11;
const UNPEND_SYSTICK: u32 = 1 << 25;

/// Without this, `cortex-m-rt` fills a kilobyte with the vectors of interrupts that never run.
#[unsafe(link_section = ".vector_table.interrupts")]
#[unsafe(no_mangle)]
static __INTERRUPTS: [usize; 2] = [0; 2];

impl Register {
    fn read(self) -> u32 {
        // SAFETY: each address is a peripheral register of this microcontroller, outside any Rust allocation.
        unsafe { with_exposed_provenance_mut::<u32>(self as usize).read_volatile() }
    }

    fn write(self, value: u32) {
        // SAFETY: as in `read`. Interrupts are masked, so enabling one runs no handler.
        unsafe { with_exposed_provenance_mut::<u32>(self as usize).write_volatile(value) }
    }
}

/// The time since power-on. The counter overflows after 497 days.
pub fn now() -> Now {
    let ticks = Register::Ticks.read();
    Now::new((ticks / TICKS_PER_SECOND).into(), ticks % TICKS_PER_SECOND * (1_000_000_000 / TICKS_PER_SECOND))
}

/// Sleeps for at most one tick, unless a byte was received or transmitted since the last call.
pub fn sleep() {
    cortex_m::asm::wfi();
    Register::UartClearInterrupts.write(UART_INTERRUPTS);
    Register::UnpendInterrupts.write(UART_INTERRUPTS);
    Register::InterruptControl.write(UNPEND_SYSTICK);
}

/// UART 0, polled. It buffers one byte, and the emulator delays the next until that is read. Physical hardware does
/// not: there, receive by interrupt or DMA into a ring buffer of the size of the link's window.
pub struct Uart(());

impl Uart {
    pub(crate) fn start() -> Self {
        cortex_m::interrupt::disable();
        Register::UartDivider.write(CLOCK_HZ / BAUD);
        // Enables the receiver, the transmitter and their interrupts.
        Register::UartControl.write(0b1111);
        Register::EnableInterrupts.write(UART_INTERRUPTS);
        Register::SysTickReload.write(CLOCK_HZ / TICKS_PER_SECOND - 1);
        // Enables SysTick on the processor's clock, with its interrupt.
        Register::SysTickControl.write(0b111);
        Self(())
    }
}

impl ErrorType for Uart {
    type Error = !;
}

impl ReadReady for Uart {
    fn read_ready(&mut self) -> Result<bool, !> {
        Ok(Register::UartState.read() & RX_BUFFER_FULL != 0)
    }
}

impl WriteReady for Uart {
    fn write_ready(&mut self) -> Result<bool, !> {
        Ok(Register::UartState.read() & TX_BUFFER_FULL == 0)
    }
}

impl Read for Uart {
    fn read(&mut self, bytes: &mut [u8]) -> Result<usize, !> {
        let Some(byte) = bytes.first_mut() else { return Ok(0) };
        while !self.read_ready()? {}
        *byte = Register::UartData.read() as u8;
        Ok(1)
    }
}

impl Write for Uart {
    fn write(&mut self, bytes: &[u8]) -> Result<usize, !> {
        let Some(&byte) = bytes.first() else { return Ok(0) };
        self.flush()?;
        Register::UartData.write(byte.into());
        Ok(1)
    }

    fn flush(&mut self) -> Result<(), !> {
        while !self.write_ready()? {}
        Ok(())
    }
}

/// Returns the peak stack usage in bytes, from the pattern that `cortex-m-rt` writes to the stack before `main`.
pub(crate) fn measure_peak_stack() -> usize {
    unsafe extern "C" {
        static _stack_end: u32;
        static _stack_start: u32;
    }
    let (bottom, top) = ((&raw const _stack_end).expose_provenance(), (&raw const _stack_start).addr());
    let is_painted = |address: &usize| {
        // SAFETY: the words are RAM, and the search ends below the frames that are in use.
        let word = unsafe { with_exposed_provenance_mut::<u32>(*address).read_volatile() };
        word == cortex_m_rt::STACK_PAINT_VALUE
    };
    top - bottom - 4 * (bottom..top).step_by(4).take_while(is_painted).count()
}
