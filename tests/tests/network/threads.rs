//! Tests of the threaded network: overlap, hooks, failures and timeouts.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use embersync::network::{DeviceHooks, Layer, Network, NetworkBuilder, Phase};
use embersync::{ErrorKind, Result, ensure, error};

use crate::layers::{CallbackLayer, TanhLayer};

const TIMEOUT: Duration = Duration::from_secs(20);

/// Declares the layer `first` on device 0, followed by `second` on device 1.
fn declare_chain(first: impl Layer + Send + 'static, second: impl Layer + Send + 'static) -> NetworkBuilder {
    let sources = Network::builder(2).timeout(TIMEOUT).input("x", 1).parameter("u", 1).parameter("v", 1);
    sources.layer("first", 0, &["x"], &["u"], first).layer("second", 1, &["first"], &["v"], second)
}

/// Returns a sender, and a layer that blocks until it sends: in the backward pass if `in_backward`, otherwise forward.
fn create_blocking_layer(in_backward: bool) -> (mpsc::Sender<()>, impl Layer + Send) {
    let (unblock, unblock_receiver) = mpsc::channel();
    let wait_for_message = move |is_backward| match is_backward == in_backward {
        true => unblock_receiver.recv_timeout(TIMEOUT).map_err(|_| error!(Closed, "the layer was not unblocked")),
        false => Ok(()),
    };
    (unblock, CallbackLayer(wait_for_message))
}

#[test]
fn update_callback_overlaps_the_backward_pass() {
    let (unblock, first) = create_blocking_layer(true);
    let mut updated = Vec::new();
    let mut network = declare_chain(first, TanhLayer).start().unwrap();
    let on_update = |update: embersync::network::Update<'_>| {
        updated.push((update.name.to_owned(), update.node));
        Ok(_ = unblock.send(()))
    };
    network.forward_backward(on_update).unwrap();
    assert_eq!(updated, [("v".into(), 2), ("u".into(), 1)]);
}

#[test]
fn backward_starts_from_the_output_gradient() {
    let mut network = declare_chain(TanhLayer, TanhLayer).start().unwrap();
    network.set_rows(2).unwrap();
    network.values_mut("x").unwrap().fill(1.0);
    network.values_mut("u").unwrap().fill(100.0);
    network.forward(Phase::Training).unwrap();
    network.output_gradient_mut("second").unwrap().copy_from_slice(&[2.0, 5.0]);
    network
        .backward(|update| {
            update.values[0] = update.gradient[0];
            Ok(())
        })
        .unwrap();
    assert_eq!(network.values("v").unwrap(), [7.0]);
}

#[test]
fn layer_error_or_panic_is_returned_and_the_next_pass_succeeds() {
    for (panics, in_backward, is_first) in (0..8).map(|case| (case & 1 > 0, case & 2 > 0, case & 4 > 0)) {
        let mut call_count = 0;
        let faulty = CallbackLayer(move |is_backward| {
            call_count += usize::from(is_backward == in_backward);
            let fails = call_count == 2 && is_backward == in_backward;
            assert!(!(fails && panics), "simulated failure");
            ensure!(!fails, NotFinite, "simulated failure");
            Ok(())
        });
        let builder = if is_first { declare_chain(faulty, TanhLayer) } else { declare_chain(TanhLayer, faulty) };
        let mut network = builder.micro_batches(4).start().unwrap();
        let error = network.forward_backward(|_| Ok(())).unwrap_err();
        let (layer, prefix) = (if is_first { "first" } else { "second" }, if panics { "panicked: " } else { "" });
        assert_eq!(error.message(), format!("layer {layer:?}: {prefix}simulated failure"));
        let mut update_count = 0;
        network
            .forward_backward(|_| {
                update_count += 1;
                Ok(())
            })
            .unwrap();
        assert_eq!(update_count, 2);
        network.stop().unwrap();
    }
}

#[test]
fn callback_error_or_panic_cancels_the_pass() {
    let mut network = declare_chain(TanhLayer, TanhLayer).start().unwrap();
    assert_eq!(
        network.forward_backward(|_| Err(error!(Full, "simulated overflow"))),
        Err(error!(Full, "simulated overflow"))
    );
    assert!(catch_unwind(AssertUnwindSafe(|| network.forward_backward(|_| panic!("simulated failure")))).is_err());
    network.forward_backward(|_| Ok(())).unwrap();
}

#[test]
fn blocked_device_delays_neither_an_error_nor_drop() {
    let ((entry_sender, entry_receiver), (_unblock, unblock_receiver)) = (mpsc::channel(), mpsc::channel::<()>());
    let blocked = CallbackLayer(move |_| Ok(_ = entry_sender.send(()).map(|()| unblock_receiver.recv())));
    let faulty = CallbackLayer(move |_| Err(error!(Io, "simulated failure after {:?}", entry_receiver.recv())));
    let towers = Network::builder(2).timeout(TIMEOUT).input("x", 1).parameter("w", 1);
    let mut network =
        towers.layer("a", 0, &["x"], &["w"], blocked).layer("b", 1, &["x"], &["w"], faulty).start().unwrap();
    let start = Instant::now();
    assert_eq!(network.forward(Phase::Training).unwrap_err().kind(), ErrorKind::Io);
    drop(network);
    assert!(start.elapsed() < TIMEOUT);
}

#[test]
fn timeout_error_names_the_running_layer() {
    let (_unblock, second) = create_blocking_layer(false);
    let mut network = declare_chain(TanhLayer, second).timeout(Duration::from_secs(1)).start().unwrap();
    let expected = error!(TimedOut, "layer \"second\" is still running after 1s");
    assert_eq!(network.forward(Phase::Evaluation), Err(expected));
}

/// Records each event with the name of its thread. The event that the second field names returns an error.
#[derive(Clone)]
struct EventLog(Arc<Mutex<Vec<String>>>, &'static str);

impl EventLog {
    fn record_event(&self, event: &str) -> Result<()> {
        self.0.lock().unwrap().push(format!("{event} on {}", thread::current().name().unwrap()));
        ensure!(event != self.1, Io, "{event} failed");
        Ok(())
    }
}

impl DeviceHooks for EventLog {
    fn start(&mut self) -> Result<()> {
        self.record_event("start")
    }

    fn fence(&mut self) -> Result<()> {
        self.record_event("fence")
    }

    fn stop(&mut self) -> Result<()> {
        self.record_event("stop")
    }
}

#[test]
fn hooks_run_on_the_device_thread_before_and_after_layers() {
    let (event_log, (unblock, first)) = (EventLog(Arc::default(), ""), create_blocking_layer(false));
    let writer = event_log.clone();
    let mut network = declare_chain(first, CallbackLayer(move |_| writer.record_event("layer")))
        .hooks(1, event_log.clone())
        .start()
        .unwrap();
    network.queue_forward(Phase::Evaluation).unwrap();
    assert!(network.values("second").is_err());
    unblock.send(()).unwrap();
    network.fence().unwrap();
    assert!(network.values("second").is_ok());
    network.stop().unwrap();
    assert_eq!(
        *event_log.0.lock().unwrap(),
        ["start", "layer", "fence", "stop"].map(|event| format!("{event} on device 1"))
    );
}

#[test]
fn hook_error_is_returned_and_the_other_devices_stop() {
    for event in ["start", "fence", "stop"] {
        let healthy_log = EventLog(Arc::default(), "");
        let started = declare_chain(TanhLayer, TanhLayer)
            .hooks(0, healthy_log.clone())
            .hooks(1, EventLog(Arc::default(), event))
            .start();
        let result = started.and_then(|mut network| network.fence().and_then(|()| network.stop()));
        assert_eq!(result, Err(error!(Io, "device 1: {event} failed")));
        assert_eq!(healthy_log.0.lock().unwrap().last().unwrap(), "stop on device 0");
    }
}
