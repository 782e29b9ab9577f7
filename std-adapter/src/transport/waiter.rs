//! Blocks one thread on any number of links.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, iter};

use super::connection::{Connection, TransportKind};
use super::poller::{Poller, SocketInterest};
use super::reactor::Reactor;
use super::wake_socket::{WakeSocket, Waker};
use crate::Result;
use crate::wait::Signal;

/// With more sockets, a few non-blocking polls cost as much as sleeping and being woken.
const MAX_SPIN_SOCKETS: usize = 64;

/// Blocks a thread until one of its links is ready. It spins briefly, then yields, then sleeps.
pub struct Waiter {
    wake_socket: Arc<WakeSocket>,
    /// Used only for its adaptive spinning and yielding.
    spin_policy: Signal,
    poller: Poller,
    /// The sockets of the current poll, and the index of each one's link in the caller's sequence.
    interests: Vec<SocketInterest>,
    link_indices: Vec<usize>,
    /// The reactors with which this waiter is registered while it sleeps.
    reactors: Vec<Arc<Reactor>>,
    /// Whether the previous wait timed out, in which case the next one does not spin.
    is_idle: bool,
}

impl Waiter {
    /// Creates a waiter for one thread.
    ///
    /// # Errors
    /// `Io` if its wakeup socket cannot be created.
    pub fn new() -> Result<Self> {
        let (spin_policy, poller, interests, link_indices, reactors) = Default::default();
        Ok(Self {
            wake_socket: WakeSocket::new()?,
            spin_policy,
            poller,
            interests,
            link_indices,
            reactors,
            is_idle: false,
        })
    }

    /// Returns a handle with which other threads end this waiter's waits.
    pub fn waker(&self) -> Waker {
        Waker(self.wake_socket.clone())
    }

    /// Blocks until a [`Waker`] is woken or one of `links` is ready. Returns `false` if `timeout` elapsed first.
    ///
    /// A link is ready if it has a frame that was not peeked yet, has capacity for its last failed reservation, has
    /// sent the frames that its last flush left pending, or has ended. These conditions are level-triggered, so no
    /// event between a call on a link and the wait is lost.
    pub fn wait<'c>(&mut self, links: impl IntoIterator<Item = &'c Connection> + Clone, timeout: Duration) -> bool {
        let iter_links = || links.clone().into_iter();
        let spin_policy = std::mem::take(&mut self.spin_policy);
        let start = match self.poll_links(&iter_links) {
            true => None,
            false if self.is_idle || self.interests.len() > MAX_SPIN_SOCKETS => Some(Instant::now()),
            false => spin_policy.spin_then_yield(timeout, &mut || self.poll_links(&iter_links)),
        };
        self.spin_policy = spin_policy;
        self.is_idle = start.is_some_and(|start| {
            let mut timeouts = iter::from_fn(|| timeout.checked_sub(start.elapsed()).filter(|time| !time.is_zero()));
            !timeouts.any(|remaining| self.sleep_on_links(&iter_links, remaining))
        });
        !self.is_idle
    }

    /// Checks the links without blocking. All TCP links take one system call together, and shared memory takes none.
    #[inline]
    fn poll_links<'c, I: Iterator<Item = &'c Connection>>(&mut self, iter_links: &impl Fn() -> I) -> bool {
        self.collect_interests(
            iter_links().enumerate().filter(|(_, link)| link.transport_kind() != TransportKind::Shm),
        );
        let has_event = if self.interests.is_empty() {
            &[]
        } else {
            self.poller.poll_sockets(self.interests.iter(), Duration::ZERO)
        };
        // `|` does not short-circuit, so the wakeup flag is cleared even if a link is ready.
        is_any_ready(iter_links(), &self.link_indices, has_event) | self.wake_socket.take_wakeup()
    }

    /// Blocks in one poll for at most `timeout`. Returns whether a link is ready or the waiter was woken.
    fn sleep_on_links<'c, I: Iterator<Item = &'c Connection>>(
        &mut self,
        iter_links: &impl Fn() -> I,
        timeout: Duration,
    ) -> bool {
        let wake_interest = self.wake_socket.begin_sleep().clone();
        for link in iter_links() {
            link.set_sleeping(true);
            if !self.reactors.iter().any(|reactor| Arc::ptr_eq(reactor, link.reactor())) {
                link.reactor().register_waiter(&self.wake_socket);
                self.reactors.push(link.reactor().clone());
            }
        }
        let is_ready = iter_links().any(|link| link.is_ready(false)) | self.wake_socket.take_wakeup();
        self.collect_interests(iter_links().enumerate());
        let timeout = if is_ready { Duration::ZERO } else { timeout };
        let has_event = self.poller.poll_sockets(self.interests.iter().chain([&wake_interest]), timeout);

        self.wake_socket.end_sleep(has_event.last() == Some(&true));
        self.reactors.drain(..).for_each(|reactor| reactor.unregister_waiter(&self.wake_socket));
        iter_links().for_each(|link| link.set_sleeping(false));
        is_ready | is_any_ready(iter_links(), &self.link_indices, has_event) | self.wake_socket.take_wakeup()
    }

    #[inline]
    fn collect_interests<'c>(&mut self, links: impl Iterator<Item = (usize, &'c Connection)>) {
        self.interests.clear();
        self.link_indices.clear();
        for (index, interest) in links.filter_map(|(index, link)| Some((index, link.poll_interest()?))) {
            self.interests.push(interest);
            self.link_indices.push(index);
        }
    }
}

impl fmt::Debug for Waiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Waiter").field("is_idle", &self.is_idle).finish_non_exhaustive()
    }
}

/// Whether any of `links` is ready. The links at `link_indices` were polled, with the results `has_event`. Every link
/// is checked, so that a busy one cannot starve the others.
#[inline]
fn is_any_ready<'c>(links: impl Iterator<Item = &'c Connection>, link_indices: &[usize], has_event: &[bool]) -> bool {
    let mut event_indices =
        link_indices.iter().zip(has_event).filter(|(_, has_event)| **has_event).map(|(index, _)| *index).peekable();
    links.enumerate().fold(false, |is_any_ready, (index, link)| {
        let is_ready = link.is_ready(event_indices.next_if_eq(&index).is_some());
        link.set_socket_empty(!is_ready && link_indices.len() > 1);
        is_any_ready | is_ready
    })
}
