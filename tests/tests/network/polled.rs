//! Compares random graphs that core polls in caller-provided memory with the same graphs on threads.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};

use embersync::ErrorKind;
use embersync_core::memory::Memory;
use embersync_core::network::{self, Network, Node, Pass, Phase, Settings};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::layers::{CallbackLayer, TanhLayer, fill_test_values};

const WIDTH: usize = 3;
const DEVICE_COUNT: usize = 3;
const NODE_NAMES: [&str; 10] = ["x", "e", "l0", "l1", "l2", "l3", "l4", "l5", "l6", "l7"];

/// The device index, the input names and the parameter name of a layer.
type LayerSpec = (usize, Vec<&'static str>, [&'static str; 1]);
type Results = BTreeMap<String, Vec<f32>>;

fn generate_graphs() -> impl Strategy<Value = Vec<LayerSpec>> {
    let layer = (0..DEVICE_COUNT, prop::collection::vec(0..100usize, 1..4), prop::sample::select(&["u", "v"][..]));
    prop::collection::vec(layer, 2..=8).prop_map(|layers| {
        let to_spec =
            |(index, (device, input_indexes, parameter)): (usize, (usize, Vec<usize>, &'static str))| match index {
                0 => (device, vec!["x", "e"], ["u"]),
                _ => (
                    device,
                    input_indexes.iter().map(|input_index| NODE_NAMES[input_index % (index + 2)]).collect(),
                    [if index == 1 { "v" } else { parameter }],
                ),
            };
        layers.into_iter().enumerate().map(to_spec).collect()
    })
}

/// Returns the outputs and gradients of one pass, polling the devices in the order of `schedule`. `perturbation` is an
/// index into the parameter `u` and the amount that is added there.
fn run_polled(
    specs: &[LayerSpec],
    rows: usize,
    micro_batches: usize,
    schedule: &[usize],
    perturbation: (usize, f32),
) -> Results {
    let sources = [Node::input("x", WIDTH), Node::embedding("e", WIDTH)];
    let mut nodes = Vec::from_iter(sources.into_iter().chain(["u", "v"].map(|name| Node::parameter(name, WIDTH))));
    nodes.extend(
        specs
            .iter()
            .zip(&NODE_NAMES[2..])
            .map(|((device, inputs, weights), name)| Node::layer(name, *device, inputs, weights, TanhLayer)),
    );
    let settings = Settings { devices: DEVICE_COUNT, micro_batches, max_rows: rows };
    let read_count = specs.iter().map(|spec| spec.1.len() + 1).sum();
    let mut bytes = vec![
        MaybeUninit::uninit();
        network::bytes_for::<TanhLayer>(settings, nodes.len(), read_count, WIDTH * rows.max(1))
    ];
    let mut network = Network::new(&mut Memory::lent(&mut bytes), settings, nodes).unwrap();
    let (mut host, devices) = network.split();
    let mut devices: Vec<_> = devices.collect();

    assert_eq!(host.set_rows(rows + 1).unwrap_err().kind(), ErrorKind::Full);
    host.set_rows(rows).unwrap();
    host.sources_mut().unwrap().enumerate().for_each(|(seed, values)| fill_test_values(values, seed));
    host.values_mut("u").unwrap()[perturbation.0] += perturbation.1;
    let mut results = Results::new();
    for pass in [Pass::Forward(Phase::Training), Pass::Backward] {
        host.begin(pass).unwrap();
        assert!(host.values("x").is_err() && host.begin(pass).is_err());
        let mut schedule = schedule.iter().copied().chain(0..DEVICE_COUNT).cycle().take(100_000);
        let mut record_gradient = |update: network::Update<'_>| {
            assert!(results.insert(update.name.into(), update.gradient.into()).is_none(), "updated twice");
            Ok(())
        };
        while !host.poll(&mut record_gradient).unwrap() {
            devices[schedule.next().expect("the pass should complete within the poll limit")].poll();
        }
    }
    results.extend(NODE_NAMES[2..][..specs.len()].iter().map(|&name| (name.into(), host.values(name).unwrap().into())));
    results
}

fn run_threaded(specs: &[LayerSpec], rows: usize, micro_batches: usize) -> Results {
    let mut builder = embersync::network::Network::builder(DEVICE_COUNT).micro_batches(micro_batches);
    builder = builder.input("x", WIDTH).embedding("e", WIDTH).parameter("u", WIDTH).parameter("v", WIDTH);
    for ((device, inputs, parameters), name) in specs.iter().zip(&NODE_NAMES[2..]) {
        builder = builder.layer(name, *device, inputs, parameters, TanhLayer);
    }
    let mut network = builder.start().unwrap();
    let mut results = Results::new();
    // The first two passes leave stale gradients and rows, which must not affect the last.
    for rows in [1, rows + 5, rows] {
        network.set_rows(rows).unwrap();
        network.sources_mut().unwrap().enumerate().for_each(|(seed, values)| fill_test_values(values, seed));
        network.forward_backward(|update| Ok(_ = results.insert(update.name.into(), update.gradient.into()))).unwrap();
    }
    results
        .extend(NODE_NAMES[2..][..specs.len()].iter().map(|&name| (name.into(), network.values(name).unwrap().into())));
    results
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn results_are_bit_identical_for_any_placement_and_schedule(
        specs in generate_graphs(),
        rows in 0..12usize,
        micro_batches in 1..5usize,
        schedule in prop::collection::vec(0..DEVICE_COUNT, 0..20),
    ) {
        let single_device_specs: Vec<LayerSpec> =
            specs.iter().map(|(_, inputs, parameters)| (0, inputs.clone(), *parameters)).collect();
        let expected = run_polled(&single_device_specs, rows, micro_batches, &[], (0, 0.0));
        prop_assert_eq!(expected.len(), specs.len() + 3);
        prop_assert_eq!(&run_polled(&specs, rows, micro_batches, &schedule, (0, 0.0)), &expected);
        prop_assert_eq!(&run_threaded(&specs, rows, micro_batches), &expected);
    }

    #[test]
    fn shared_parameter_accumulates_the_gradients_of_all_outputs(
        specs in generate_graphs(),
        micro_batches in 1..5usize,
        weight_index in 0..WIDTH,
    ) {
        let run_perturbed = |perturbation| run_polled(&specs, 5, micro_batches, &[], (weight_index, perturbation));
        let outputs =
            NODE_NAMES[2..][..specs.len()].iter().filter(|name| specs.iter().all(|spec| !spec.1.contains(name)));
        let compute_loss = |results: Results| outputs.clone().flat_map(|&name| &results[name]).sum::<f32>();
        let finite_difference = (compute_loss(run_perturbed(2e-3)) - compute_loss(run_perturbed(-2e-3))) / 4e-3;
        let gradient = run_perturbed(0.0)["u"][weight_index];
        prop_assert!(
            (finite_difference - gradient).abs() <= 0.01 * gradient.abs().max(1.0),
            "expected {}, got {}",
            finite_difference,
            gradient
        );
    }
}

#[test]
fn device_with_two_pipeline_stages_interleaves_micro_batches() {
    let log = Arc::new(Mutex::new(String::new()));
    let create_logging_layer = |layer_name| {
        let log = Arc::clone(&log);
        CallbackLayer(move |_| {
            log.lock().unwrap().push(layer_name);
            Ok(())
        })
    };
    let mut network = embersync::network::Network::builder(2)
        .micro_batches(4)
        .layer("c", 0, &["b"], &["w"], create_logging_layer('c'))
        .layer("b", 1, &["a"], &["w"], TanhLayer)
        .layer("a", 0, &["x"], &["w"], create_logging_layer('a'))
        .input("x", 1)
        .parameter("w", 1)
        .start()
        .unwrap();
    network.forward_backward(|_| Ok(())).unwrap();
    assert_eq!(*log.lock().unwrap(), ["aaacaccc", "cccacaaa"].concat());
}
