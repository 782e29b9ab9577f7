//! Tests of the errors for invalid graphs and calls.

use embersync::network::{Network, NetworkBuilder, Phase};

use crate::layers::{DetachedLayer, TanhLayer};

fn declare_sources() -> NetworkBuilder {
    Network::builder(2).input("x", 2).parameter("w", 2)
}

fn declare_valid_graph() -> NetworkBuilder {
    declare_sources().layer("a", 0, &["x"], &["w"], TanhLayer)
}

#[test]
fn invalid_graph_error_names_the_node() {
    let cycle = declare_sources()
        .layer("downstream", 0, &["b"], &["w"], TanhLayer)
        .layer("a", 0, &["x", "b"], &["w"], TanhLayer)
        .layer("b", 1, &["a"], &["w"], TanhLayer);
    let cases = [
        (cycle, r#"layer "a": it is part of a cycle"#),
        (declare_valid_graph().layer("b", 0, &["b"], &["w"], TanhLayer), r#"layer "b": it is part of a cycle"#),
        (
            declare_valid_graph().layer("b", 2, &["a"], &["w"], TanhLayer),
            r#"layer "b": there is no device 2, only 0 to 1"#,
        ),
        (
            declare_valid_graph().input("y", 3).layer("b", 1, &["a", "y"], &["w"], TanhLayer),
            r#"layer "b": input widths [2, 3] do not match parameter lengths [2]"#,
        ),
        (declare_valid_graph().layer("b", 0, &["z"], &["w"], TanhLayer), r#"layer "b": the network has no node "z""#),
        (
            declare_valid_graph().layer("b", 0, &["w"], &["w"], TanhLayer),
            r#"layer "b": "w" cannot be one of its inputs"#,
        ),
        (
            declare_valid_graph().layer("b", 0, &["x"], &["a"], TanhLayer),
            r#"layer "b": "a" cannot be one of its parameters"#,
        ),
        (
            declare_valid_graph().layer("b", 0, &["x"; 9], &["w"], TanhLayer),
            r#"layer "b": it has 9 inputs, and the limit is 8"#,
        ),
        (declare_valid_graph().layer("b", 0, &[], &[], TanhLayer), r#"layer "b": panicked: index out of bounds"#),
        (declare_valid_graph().input("a", 2), r#"two nodes are named "a""#),
        (declare_valid_graph().parameter("unused", 2), r#"no layer reads "unused""#),
        (declare_valid_graph().layer("b", 0, &["a"], &["w"], DetachedLayer), r#"no layer gives "a" a gradient"#),
        (declare_valid_graph().input("y", 0), r#"the width or length of "y" must be positive, got 0"#),
        (declare_valid_graph().micro_batches(0), "micro_batches must be 1 to 1024, got 0"),
        (declare_valid_graph().hooks(2, ()), "hooks: device 2 is out of range for 2 devices"),
        (Network::builder(0), "devices must be 1 to 256, got 0"),
    ];
    for (builder, expected) in cases {
        let error = builder.start().expect_err(expected);
        assert!(error.message().starts_with(expected), "{error}");
    }
}

#[test]
fn backward_requires_a_preceding_training_forward_pass() {
    let mut network = declare_valid_graph().start().unwrap();
    let can_run_backward = |network: &mut Network| network.backward(|_| Ok(())).is_ok();
    assert!(!can_run_backward(&mut network));
    network.forward(Phase::Evaluation).unwrap();
    assert!(!can_run_backward(&mut network));
    network.forward(Phase::Training).unwrap();
    network.set_rows(3).unwrap();
    assert!(!can_run_backward(&mut network));
    network.forward(Phase::Training).unwrap();
    assert!(can_run_backward(&mut network));
    assert!(!can_run_backward(&mut network));
}

#[test]
fn network_remains_usable_after_an_invalid_row_count_or_node() {
    let mut network = declare_valid_graph().start().unwrap();
    assert_eq!(network.set_rows(usize::MAX).unwrap_err().kind(), embersync::ErrorKind::Full);
    assert!(network.values_mut("a").is_err() && network.output_gradient_mut("x").is_err());
    network.forward(Phase::Evaluation).unwrap();
    assert!(network.values("a").unwrap().is_empty());
}
