//! No crate has an import cycle among sibling modules, at any nesting depth.
//!
//! A use of an item counts as a dependency on the module that defines it, through any re-exports. A module and its
//! own descendants may use each other.

mod cycles;
mod parse;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cycles::find_cycle_edges;
use crate::parse::parse_crate;

/// Returns the root file of every library, binary, test, benchmark and example in the workspace at `directory`.
fn list_crate_roots(directory: &str) -> Vec<PathBuf> {
    let mut command = Command::new(env!("CARGO"));
    command.args(["metadata", "--no-deps", "--offline", "--format-version=1"]);
    let output = command.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(directory)).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let packages = metadata["packages"].as_array().unwrap();
    let targets = packages.iter().flat_map(|package| package["targets"].as_array().unwrap());
    targets.map(|target| target["src_path"].as_str().unwrap().into()).collect()
}

#[test]
fn no_crate_has_an_import_cycle() {
    let roots = ["..", "firmware", "fuzz"].map(list_crate_roots).concat();
    assert!(roots.iter().any(|root| root.ends_with("core/src/lib.rs")), "{roots:?}");
    let mut report = String::new();
    for root in roots {
        let edges = find_cycle_edges(&parse_crate(&root));
        if !edges.is_empty() {
            report += &format!("\n{}\n    {}", root.display(), edges.join("\n    "));
        }
    }
    assert!(report.is_empty(), "these imports form cycles:{report}");
}

/// Returns the cycle edges, without their examples, of a crate that consists of `files`.
fn find_edges_in(files: &[(&str, &str)]) -> Vec<String> {
    let directory = tempfile::tempdir().unwrap();
    for (name, source) in files {
        let file = directory.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, source)).unwrap();
    }
    let edges = find_cycle_edges(&parse_crate(&directory.path().join("lib.rs")));
    edges.iter().map(|edge| edge.split_once(" (").unwrap().0.to_owned()).collect()
}

#[test]
fn detects_a_cycle_through_each_form_of_reference() {
    let root = "mod a; mod b; pub use a::A as Renamed; pub use a::*;";
    let module_a = "use crate::b::B; pub struct A; #[macro_export] macro_rules! exported { () => {} }";
    let find_edges = |reference: &str| {
        find_edges_in(&[("lib.rs", root), ("a.rs", module_a), ("b/mod.rs", &format!("pub struct B; {reference}"))])
    };
    for reference in [
        "use crate::a::A;",
        "use super::{a::{self}};",
        "use crate::Renamed;",
        "use crate::A;",
        "use crate::exported;",
        "use super::*; fn f(_: Renamed) {}",
        "fn f() { use crate::a::A; }",
        "fn f(_: Vec<crate::a::A>) {}",
        "fn f() { vec![crate::a::A]; }",
        "macro_rules! m { () => { $crate::a::A } }",
        "mod inner { use super::super::a::A; }",
    ] {
        assert_eq!(find_edges(reference), ["a -> b", "b -> a"], "{reference}");
    }
    assert_eq!(find_edges("use super::*; fn f(a: u8) -> u8 { a }"), [""; 0]);
}

#[test]
fn detects_a_long_cycle_among_nested_siblings() {
    let edges = find_edges_in(&[
        ("lib.rs", "mod outer;"),
        ("outer.rs", "mod a; mod b; #[path = \"other.rs\"] mod c; mod d { use super::a::A; } use c::C;"),
        ("outer/a.rs", "pub struct A(super::b::B);"),
        ("outer/b.rs", "pub struct B(super::C);"),
        ("other.rs", "pub struct C(Box<crate::outer::a::A>);"),
    ]);
    assert_eq!(edges, ["outer::a -> outer::b", "outer::b -> outer::c", "outer::c -> outer::a"]);
}

#[test]
fn a_reexport_counts_for_the_defining_module() {
    let source = "
        mod low { pub struct Low; }
        mod middle { pub struct Middle(crate::high::Low); }
        mod high { pub use crate::low::Low; use crate::middle::Middle; }";
    assert_eq!(find_edges_in(&[("lib.rs", source)]), [""; 0]);
}
