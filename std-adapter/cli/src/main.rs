//! The `embersync` binary.

#[global_allocator]
static ALLOCATOR: embersync_cli::CommandAllocator = embersync_cli::CommandAllocator;

fn main() -> std::process::ExitCode {
    embersync_cli::run(std::env::args_os()).into()
}
