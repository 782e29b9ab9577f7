//! Interrupts a thread that is blocked in a socket poll.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::{fmt, io};

use embersync_core::link::Interest;

use super::poller::{SocketHandle, SocketInterest};
use crate::{Result, error};

/// Ends the current or the next [`wait`](super::Waiter::wait) of one waiter, from any thread.
#[derive(Clone)]
pub struct Waker(pub(super) Arc<WakeSocket>);

impl Waker {
    /// Wakes the waiter. It makes a system call only if the waiter is sleeping.
    pub fn wake(&self) {
        self.0.wake();
    }
}

impl fmt::Debug for Waker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Waker").finish_non_exhaustive()
    }
}

#[cfg(unix)]
type DatagramSocket = std::os::unix::net::UnixDatagram;
#[cfg(not(unix))]
type DatagramSocket = std::net::UdpSocket;

/// A socket pair whose receiver one thread polls, and whose sender other threads write to.
pub(super) struct WakeSocket {
    sender: DatagramSocket,
    receiver: Arc<DatagramSocket>,
    interest: SocketInterest,
    is_woken: AtomicBool,
    is_sleeping: AtomicBool,
}

impl WakeSocket {
    pub(super) fn new() -> Result<Arc<Self>> {
        let (sender, receiver) =
            create_socket_pair().map_err(|cause| error!(Io, "cannot create a socket pair: {cause}"))?;
        let receiver = Arc::new(receiver);
        let interest = (receiver.clone() as SocketHandle, Interest::READ);
        Ok(Arc::new(Self {
            sender,
            receiver,
            interest,
            is_woken: AtomicBool::new(false),
            is_sleeping: AtomicBool::new(false),
        }))
    }

    /// Sets the wakeup flag, and interrupts the poll.
    pub(super) fn wake(&self) {
        self.is_woken.store(true, SeqCst);
        self.interrupt_poll();
    }

    /// Makes a sleeping thread check its conditions again, without setting the wakeup flag.
    pub(super) fn interrupt_poll(&self) {
        if self.is_sleeping.load(SeqCst) && self.is_sleeping.swap(false, SeqCst) {
            // If the socket buffer is full, the receiver is readable already.
            let _ = self.sender.send(&[0]);
        }
    }

    /// Clears the wakeup flag, and returns whether it was set.
    #[inline]
    pub(super) fn take_wakeup(&self) -> bool {
        self.is_woken.load(SeqCst) && self.is_woken.swap(false, SeqCst)
    }

    /// Returns the socket to poll, which every later wakeup makes readable. Check the conditions again before blocking.
    pub(super) fn begin_sleep(&self) -> &SocketInterest {
        self.is_sleeping.store(true, SeqCst);
        &self.interest
    }

    /// Reverts [`begin_sleep`](Self::begin_sleep), and consumes a datagram if the socket `is_readable`.
    pub(super) fn end_sleep(&self, is_readable: bool) {
        self.is_sleeping.store(false, Relaxed);
        if is_readable {
            let _ = self.receiver.recv(&mut [0]);
        }
    }
}

fn create_socket_pair() -> io::Result<(DatagramSocket, DatagramSocket)> {
    #[cfg(unix)]
    let (sender, receiver) = DatagramSocket::pair()?;
    #[cfg(not(unix))]
    let (sender, receiver) = {
        let (sender, receiver) = (DatagramSocket::bind("127.0.0.1:0")?, DatagramSocket::bind("127.0.0.1:0")?);
        sender.connect(receiver.local_addr()?)?;
        receiver.connect(sender.local_addr()?)?;
        (sender, receiver)
    };
    sender.set_nonblocking(true)?;
    receiver.set_nonblocking(true)?;
    Ok((sender, receiver))
}
