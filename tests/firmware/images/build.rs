//! Passes the linker scripts to the linker, and generates constants from the recorded optimizer vectors for the
//! self-test.

use std::path::Path;
use std::{env, fs};

use serde_json::Value;

fn main() {
    let (manifest_directory, output_directory) =
        (env::var("CARGO_MANIFEST_DIR").unwrap(), env::var("OUT_DIR").unwrap());
    println!("cargo::rustc-link-search={manifest_directory}");
    println!("cargo::rustc-link-arg=-Tlink.x");
    println!("cargo::rustc-link-arg=-Tdefmt.x");
    println!("cargo::rustc-link-arg=--icf=all");
    println!("cargo::rerun-if-changed=memory.x");
    println!("cargo::rerun-if-changed=../../vectors");
    let recordings = ["torch", "mindspore", "tensorflow"].map(|name| {
        format_recording(&serde_json::from_slice(&fs::read(format!("../../vectors/{name}.json")).unwrap()).unwrap())
    });
    fs::write(Path::new(&output_directory).join("recordings.rs"), format_slice(recordings)).unwrap();
}

fn format_slice(items: impl IntoIterator<Item = String>) -> String {
    format!("&[{}]", Vec::from_iter(items).join(","))
}

fn format_list(list: &Value, format_item: impl Fn(&Value) -> String) -> String {
    format_slice(list.as_array().unwrap().iter().map(format_item))
}

fn format_float(number: &Value) -> String {
    format!("{:?}", number.as_f64().unwrap_or(0.0) as f32)
}

fn format_rows(rows: &Value) -> String {
    format_slice(rows.as_array().unwrap().iter().flat_map(|row| row.as_array().unwrap()).map(format_float))
}

fn format_recording(file: &Value) -> String {
    let steps = format_list(&file["steps"], |step| {
        format!("({}, &{}, {})", format_float(&step["lr"]), step["ids"], format_rows(&step["grads"]))
    });
    let cases = format_list(&file["cases"], |case| {
        let after =
            case["after"].as_object().unwrap().iter().map(|(step, rows)| format!("({step}, {})", format_rows(rows)));
        format!(
            "Case {{ optimizer: {}, expected_tables: {} }}",
            format_optimizer(&case["optimizer"]),
            format_slice(after)
        )
    });
    format!("Recording {{ initial: {}, steps: {steps}, cases: {cases} }}", format_rows(&file["initial"]))
}

fn format_optimizer(settings: &Value) -> String {
    let kind = settings["kind"].as_str().unwrap();
    let (name, numbers, flags): (_, &[_], &[_]) = match kind {
        "Sgd" => (kind, &["momentum"], &[]),
        "Adagrad" => (kind, &["eps", "initial_accumulator"], &[]),
        "Ftrl" => (kind, &["l1", "l2", "lr_power", "initial_accumulator"], &[]),
        _ => ("Adam", &["beta1", "beta2", "eps", "weight_decay"], &["nesterov", "eps_corrected"]),
    };
    let numbers = numbers.iter().map(|field| format!("{field}: {},", format_float(&settings[field])));
    let flags = flags.iter().map(|field| format!("{field}: {},", settings[field] == true));
    format!("Optimizer::{kind}({name} {{ {} }})", numbers.chain(flags).collect::<String>())
}
