//! Runs the QEMU example of `docs/embedding.md`.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::symlink;

use embersync_training::TABLE_NAMES;

use crate::get_artifact_path;
use crate::process::{MEMBER_PATH, TestEnvironment};

#[test]
#[ignore = "needs tests/firmware/run"]
fn the_documented_commands_run_an_image() {
    let (environment, example) = (TestEnvironment::new(), include_str!(concat!(env!("OUT_DIR"), "/embedding-1.sh")));
    let commands = example.strip_prefix("tests/firmware/run images\n").expect("the images are built already");
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let setup = "PATH=$PWD:$PATH\nEMBERSYNC_HEARTBEAT_TIMEOUT=10\ntrap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n";
    let directory = environment.directory.path();
    fs::write(directory.join("script"), [setup, &commands.replace("7700", &port.to_string())].concat()).unwrap();
    symlink(get_artifact_path(""), directory.join("target"))
        .and_then(|()| symlink(MEMBER_PATH, directory.join("embersync")))
        .unwrap();
    let output = environment.spawn("timeout 170 bash -e script").expect_success();
    assert!(TABLE_NAMES.iter().all(|name| output.contains(&format!("{name}: "))), "{output}");
}
