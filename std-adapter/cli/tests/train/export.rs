//! `embersync export --dtype`. The Python package's `test_export.py` compares the values with torch's.

use embersync::checkpoint::ExportOptions;
use embersync::{Checkpoint, Job};

use crate::{TestDirectory, generate_clicks};

#[test]
fn import_rejects_rounded_weights_and_the_library_keeps_its_metadata_key() {
    let directory = TestDirectory::new().with_file("rows", generate_clicks(0..100).join("\n"));
    directory.expect_train_report("rows --epochs 1 --checkpoint run");
    let file = directory.0.path().join("model");
    for (dtype, tensor_type) in [("f16", "F16"), ("bf16", "BF16"), ("int8", "U8")] {
        directory.run_command(&format!("export run model --dtype {dtype}")).unwrap();
        let cause = Job::local().unwrap().import(&file).unwrap_err();
        assert!(cause.message().contains(&format!("table bias has {tensor_type} weights")), "{cause}");
    }
    let checkpoint = Checkpoint::open(directory.0.path().join("run")).unwrap();
    let cause = checkpoint.export_with(&file, &ExportOptions::default().metadata("embersync", "")).unwrap_err();
    assert!(cause.message().contains("is reserved"), "{cause}");
}
