//! A simulated process, which drives its links and waits on them as the operating system and the adapter would.

use std::rc::Rc;
use std::time::Duration;

use embersync::{Result, error};
use embersync_core::link::{Link, Settings, Side, StreamLink};
use embersync_core::memory::{Buffer, Heap, Memory};
use embersync_core::scheduler::{Address, Event, Identity, JoinRequest, JoinResponse, Member, NamedLink, Role};
use embersync_core::time::Now;
use embersync_core::wire::LinkPort;
use embersync_core::worker::{Call, Ports, Session, SessionVisitor};

use crate::plan::{Plan, TIMEOUTS};
use crate::world::{SimulatedConnection, Socket, World};

pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) fn create_memory() -> Memory<'static> {
    Memory::growable(Heap::new(usize::MAX))
}

/// One end of a link.
pub(crate) struct LinkEndpoint {
    pub(crate) port: LinkPort<NamedLink<StreamLink<Socket, Buffer<'static, u64>>>>,
    connection: Rc<SimulatedConnection>,
    side: Side,
}

impl LinkEndpoint {
    /// Reconnects a broken connection and runs the link's timers. Returns the deadline of the next call.
    fn drive_io(&mut self, world: &Rc<World>) -> Option<Now> {
        let link = &mut self.port.0.link;
        if let Some(socket) = (self.side == Side::Answering).then(|| self.connection.unaccepted_socket.take()).flatten()
        {
            link.resume(socket);
        }
        let deadline = link.poll(world.now()).ok();
        if link.is_broken() && self.side == Side::Calling {
            match world.has_terminated(self.connection.endpoints[1]) && !self.connection.is_partitioned.get() {
                true => link.abort(error!(PeerLost, "the connection was refused")),
                false => link.resume(world.connect(&self.connection)),
            }
            return Some(world.now());
        }
        let has_more = !link.has_ended() && link.stream().is_some_and(Socket::is_readable);
        if has_more { Some(world.now()) } else { deadline }
    }
}

pub(crate) struct Process {
    pub(crate) world: Rc<World>,
    pub(crate) plan: Rc<Plan>,
    pub(crate) index: usize,
    pub(crate) links: Vec<LinkEndpoint>,
    scheduler: Option<(Member, LinkEndpoint)>,
    pub(crate) outcome: Option<Result<()>>,
    /// The earliest wakeup that is scheduled for its timers.
    wakeup: Now,
}

impl Ports for Process {
    fn visit_sessions(&mut self, sessions: &mut [Session<'_>], _: usize, visit: &SessionVisitor<'_>) {
        sessions.iter_mut().zip(&mut self.links).for_each(|(session, endpoint)| visit(session, &mut endpoint.port));
    }
}

impl Process {
    pub(crate) fn new(world: &Rc<World>, plan: &Rc<Plan>, index: usize) -> Self {
        Self {
            world: world.clone(),
            plan: plan.clone(),
            index,
            links: Vec::new(),
            scheduler: None,
            outcome: None,
            wakeup: Now::ZERO,
        }
    }

    fn create_endpoint(&self, connection: Rc<SimulatedConnection>, socket: Socket, side: Side) -> LinkEndpoint {
        let Plan { max_frame, window, .. } = *self.plan;
        let defaults = Settings::new(side, 1 + self.index as u64);
        let settings = Settings { max_frame, window, checksum: false, resumable: true, timeouts: TIMEOUTS, ..defaults };
        let peer = self.plan.get_identity(connection.endpoints[usize::from(side == Side::Calling)]);
        LinkEndpoint {
            port: LinkPort(NamedLink { link: StreamLink::new(socket, settings, &mut create_memory()).unwrap(), peer }),
            connection,
            side,
        }
    }

    /// Connects to the process at `address`, which is its index.
    pub(crate) fn connect(&self, address: &Address) -> LinkEndpoint {
        let (connection, socket) = self.world.create_connection(self.index, address.as_str().parse().unwrap());
        self.create_endpoint(connection, socket, Side::Calling)
    }

    pub(crate) fn accept(&mut self) {
        for connection in self.world.accept(self.index) {
            let socket = connection.unaccepted_socket.take().unwrap();
            self.links.push(self.create_endpoint(connection, socket, Side::Answering));
        }
    }

    /// Waits until bytes arrive, a timer expires, or the time is `until`.
    pub(crate) async fn wait_for_event(&mut self, until: Option<Now>) {
        let before = self.get_readiness();
        let deadline = self.drive_io().into_iter().chain(until).min();
        if let Some(deadline) = deadline.filter(|&deadline| deadline < self.wakeup || self.wakeup <= self.world.now()) {
            self.wakeup = deadline;
            self.world.wake(self.index, deadline);
        }
        // `drive_io` reads from the sockets, and a change in readiness would end a real wait immediately.
        if self.get_readiness() == before {
            World::yield_now().await;
            self.drive_io();
        }
    }

    fn get_readiness(&self) -> Vec<[bool; 3]> {
        let links = self.links.iter().chain(self.scheduler.iter().map(|(_, endpoint)| endpoint));
        links
            .map(|endpoint| &endpoint.port.0.link)
            .map(|link| [link.has_frame(), link.has_ended(), link.can_reserve(link.max_frame())])
            .collect()
    }

    fn drive_io(&mut self) -> Option<Now> {
        let links = self.links.iter_mut().chain(self.scheduler.iter_mut().map(|(_, endpoint)| endpoint));
        links.filter_map(|endpoint| endpoint.drive_io(&self.world)).min()
    }

    fn poll_event(&mut self) -> Option<Event> {
        let (member, endpoint) = self.scheduler.as_mut()?;
        let event = member.poll(&mut endpoint.port.0.link)?;
        if let Event::Ended(outcome) = &event {
            self.outcome = Some(outcome.clone());
        }
        Some(event)
    }

    /// Returns the job's error if the scheduler has reported one.
    pub(crate) fn check_outcome(&mut self) -> Result<()> {
        self.poll_event();
        self.outcome.clone().unwrap_or(Ok(()))
    }

    /// Joins the job, and returns the scheduler's response and the servers.
    pub(crate) async fn join(&mut self) -> Result<(JoinResponse, Vec<Identity>)> {
        self.sleep(self.world.sample_duration(self.plan.max_step_duration)).await?;
        let (Identity { role, rank, address }, scheduler) =
            (self.plan.get_identity(self.index), self.plan.get_identity(0));
        let Plan { size, mode, .. } = *self.plan;
        let request =
            JoinRequest { role, rank: Some(rank), hosts_shard: false, shard_count: 1, size, mode, address, launch: 0 };
        self.scheduler = Some((Member::new(scheduler.clone(), request), self.connect(&scheduler.address)));
        let mut servers = Vec::new();
        loop {
            match self.poll_event() {
                Some(Event::Entry { member, .. }) => servers.extend((member.role == Role::Server).then_some(member)),
                Some(Event::JoinResponse(response)) => return Ok((response, servers)),
                Some(Event::Ended(outcome)) => return Err(outcome.unwrap_err()),
                None => self.wait_for_event(None).await,
            }
        }
    }

    /// Simulates user code that runs for `time`, while the links' background thread continues.
    pub(crate) async fn sleep(&mut self, time: Duration) -> Result<()> {
        let until = self.world.now() + time;
        while self.world.now() < until {
            self.check_outcome()?;
            self.wait_for_event(Some(until)).await;
        }
        Ok(())
    }

    pub(crate) async fn run<T>(&mut self, call: Result<impl Call<Output = T>>) -> Result<T> {
        let mut call = call?;
        loop {
            if let std::task::Poll::Ready(result) = call.poll(self) {
                return result;
            }
            self.check_outcome()?;
            self.wait_for_event(None).await;
        }
    }

    /// Reports `local_result` to the scheduler, unless the job has ended, and exits with the job's outcome.
    pub(crate) async fn report_and_exit(mut self, local_result: Result<()>) -> Result<()> {
        let (member, _) = self.scheduler.as_mut().unwrap();
        match local_result {
            Ok(()) => member.finish(),
            Err(cause) => member.fail(cause),
        }
        while self.check_outcome().is_ok() && self.outcome.is_none() {
            self.wait_for_event(None).await;
        }
        let outcome = self.outcome.take().unwrap();
        self.exit().await;
        outcome
    }

    /// Closes all links, and waits up to `CLOSE_TIMEOUT` for their last frames to be delivered.
    pub(crate) async fn exit(mut self) {
        self.links.extend(self.scheduler.take().map(|(_, endpoint)| endpoint));
        self.links.iter_mut().for_each(|endpoint| endpoint.port.0.close(&error!(Closed, "the link was closed")));
        let until = self.world.now() + CLOSE_TIMEOUT;
        while self.world.now() < until && !self.links.iter().all(|endpoint| endpoint.port.0.link.is_finished()) {
            self.wait_for_event(Some(until)).await;
        }
    }
}
