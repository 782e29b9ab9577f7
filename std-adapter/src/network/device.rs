//! The device threads. Each runs the layer calls that core schedules, and handles fence and stop requests when idle.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use embersync_core::network::{Backward, Device, Forward, Layer, WakeTarget};
use embersync_core::{Result, error};

use crate::deadline::Deadline;
use crate::wait::Signal;

/// How long `drop` waits for the threads. A device may be blocked in a collective that fails only after the dropping
/// worker has failed, so a slower thread is detached. It runs its stop hook and exits when its layer returns.
const DROP_TIMEOUT: Duration = Duration::from_secs(1);

/// Callbacks that run on the thread of a device, for example to bind it to an accelerator or a CPU core.
pub trait DeviceHooks: Send + 'static {
    /// Runs before the first layer call. An error fails [`NetworkBuilder::start`](super::NetworkBuilder::start).
    fn start(&mut self) -> Result<()> {
        Ok(())
    }

    /// Runs at [`Network::fence`](super::Network::fence), to wait for work that layers have queued.
    fn fence(&mut self) -> Result<()> {
        Ok(())
    }

    /// Runs after the last layer, if `start` succeeded.
    fn stop(&mut self) -> Result<()> {
        Ok(())
    }
}

impl DeviceHooks for () {}

/// Wraps a layer, and converts its panics to errors.
pub(super) struct PanicSafeLayer(pub(super) Box<dyn Layer + Send>);

impl Layer for PanicSafeLayer {
    fn width(&self, inputs: &[usize], parameters: &[usize]) -> Result<usize> {
        catch_panic(|| self.0.width(inputs, parameters))
    }

    fn gives_gradient(&self, input: usize) -> bool {
        self.0.gives_gradient(input)
    }

    fn forward(&mut self, call: Forward<'_>) -> Result<()> {
        catch_panic(|| self.0.forward(call))
    }

    fn backward(&mut self, call: Backward<'_, '_>) -> Result<()> {
        catch_panic(|| self.0.backward(call))
    }
}

fn catch_panic<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(error!(Invalid, "panicked: {}", message.unwrap_or("no message")))
    })
}

/// The wake-up signals of the host and of each device.
pub(super) struct Signals {
    pub(super) host: Signal,
    devices: Vec<Signal>,
}

impl Signals {
    pub(super) fn wake_devices(&self) {
        self.devices.iter().for_each(Signal::notify);
    }

    fn get_signal(&self, target: WakeTarget) -> &Signal {
        match target {
            WakeTarget::Host => &self.host,
            WakeTarget::Device(device) => &self.devices[device],
        }
    }
}

type ReplySender = Sender<Result<()>>;
type DeviceWithHooks = (Device<'static, 'static, PanicSafeLayer>, Box<dyn DeviceHooks>);

enum Request {
    Fence(ReplySender),
    Stop(ReplySender),
}

/// The threads of all devices.
pub(super) struct DeviceThreads {
    pub(super) signals: Arc<Signals>,
    queues: Vec<Sender<Request>>,
    handles: Vec<JoinHandle<()>>,
}

impl DeviceThreads {
    pub(super) fn spawn_threads(devices: Vec<DeviceWithHooks>, timeout: Duration) -> Result<Self> {
        let signals = Signals { host: Signal::default(), devices: devices.iter().map(|_| Signal::default()).collect() };
        let mut threads = Self { signals: Arc::new(signals), queues: Vec::new(), handles: Vec::new() };
        let mut replies = Vec::new();
        for (index, device) in devices.into_iter().enumerate() {
            let ((queue, requests), (start_reply, reply)) = (mpsc::channel(), mpsc::channel());
            let signals = Arc::clone(&threads.signals);
            let handle = thread::Builder::new()
                .name(format!("device {index}"))
                .spawn(move || run_device(index, device, &signals, &requests, &start_reply))
                .map_err(|cause| error!(Io, "cannot spawn the thread of device {index}: {cause}"))?;
            threads.queues.push(queue);
            threads.handles.push(handle);
            replies.push(reply);
        }
        wait_for_replies(replies, timeout)?.map(|()| threads)
    }

    pub(super) fn run_fence_hooks(&self, timeout: Duration) -> Result<()> {
        wait_for_replies(self.send_requests(Request::Fence), timeout)?
    }

    pub(super) fn stop_threads(&mut self, timeout: Duration) -> Result<()> {
        let (replies, handles) = (self.send_requests(Request::Stop), std::mem::take(&mut self.handles));
        self.queues.clear();
        let result = wait_for_replies(replies, timeout)?;
        // Panics in hooks and layers are caught, so only a destructor can have panicked, after all work was complete.
        handles.into_iter().for_each(|handle| _ = handle.join());
        result
    }

    fn send_requests(&self, make_request: fn(ReplySender) -> Request) -> Vec<Receiver<Result<()>>> {
        let send_request = |queue: &Sender<Request>| {
            let (reply, receiver) = mpsc::channel();
            // If the thread has exited, the reply sender is dropped, which `wait_for_replies` detects.
            _ = queue.send(make_request(reply));
            receiver
        };
        let replies = self.queues.iter().map(send_request).collect();
        self.signals.wake_devices();
        replies
    }
}

impl Drop for DeviceThreads {
    fn drop(&mut self) {
        _ = self.stop_threads(DROP_TIMEOUT);
    }
}

/// Waits for all `replies`. The outer error is the expiry of `timeout`, and the inner one is the first device error.
fn wait_for_replies(replies: Vec<Receiver<Result<()>>>, timeout: Duration) -> Result<Result<()>> {
    let mut deadline = Deadline::new(Instant::now(), timeout);
    replies.iter().enumerate().try_fold(Ok(()), |first_result, (index, reply)| {
        let received = loop {
            let poll_timeout = deadline.poll_timeout();
            match reply.recv_timeout(poll_timeout.unwrap_or_default()) {
                Err(mpsc::RecvTimeoutError::Timeout) if poll_timeout.is_some() => {}
                received => break received,
            }
        };
        let result = match received {
            Ok(result) => result,
            Err(mpsc::RecvTimeoutError::Disconnected) => Err(error!(Closed, "its thread has exited")),
            Err(_) => return Err(error!(TimedOut, "timed out after {timeout:?} waiting for device {index}")),
        };
        Ok(first_result.and(result.map_err(|error| error.context(format_args!("device {index}")))))
    })
}

/// The main loop of a device thread. Sending a reply fails only if the caller has timed out, so that error is ignored.
fn run_device(
    index: usize,
    (mut device, mut hooks): DeviceWithHooks,
    signals: &Signals,
    requests: &Receiver<Request>,
    start_reply: &ReplySender,
) {
    let result = catch_panic(|| hooks.start());
    _ = start_reply.send(result.clone());
    if result.is_err() {
        return;
    }
    let signal = &signals.devices[index];
    loop {
        let epoch = signal.epoch();
        if device.poll_and_wake(|target| signals.get_signal(target).notify()) {
            continue;
        }
        match requests.try_recv() {
            Ok(Request::Fence(reply)) => _ = reply.send(catch_panic(|| hooks.fence())),
            Ok(Request::Stop(reply)) => return drop(reply.send(catch_panic(|| hooks.stop()))),
            Err(TryRecvError::Empty) => _ = signal.wait(epoch, Duration::from_secs(3600)),
            Err(TryRecvError::Disconnected) => return,
        }
    }
}
