//! Runs the examples that `build.rs` extracts from the README and `docs/`. Each test defines the variables that its
//! example uses, and asserts the result.

#![cfg(target_os = "linux")]
#![allow(clippy::unnecessary_operation, reason = "an example is a block, even of one statement")]

/// Expands to the path of the extracted example `$name`.
macro_rules! example {
    ($name:literal) => {
        concat!(env!("OUT_DIR"), "/", $name)
    };
}

mod bare;
mod client;
mod library;
#[allow(dead_code, reason = "the cluster tests use the other helpers")]
#[path = "../cluster/process.rs"]
mod process;
mod shell;

/// The examples that build the project, or need its firmware images or its Python package.
const EXTERNALLY_TESTED_EXAMPLES: [&str; 5] = [
    "README-1.sh",    // tests/packaging/run
    "embedding-1.sh", // tests/firmware/host/manual.rs
    "python-1.sh",    // std-adapter/python/tests/packaging_tests.py
    "python-2.sh",    // std-adapter/python/tests/test_launchers.py
    "serving-1.sh",   // std-adapter/python/tests/test_serving.py
];

#[test]
fn every_example_has_a_test() {
    let tests = [include_str!("bare.rs"), include_str!("library.rs"), include_str!("shell.rs")].concat();
    let is_tested =
        |name: &&str| EXTERNALLY_TESTED_EXAMPLES.contains(name) || tests.contains(&format!("example!({name:?})"));
    let untested: Vec<_> = include_str!(example!("names")).lines().filter(|name| !is_tested(name)).collect();
    assert!(untested.is_empty(), "no test runs {untested:?}");
}
