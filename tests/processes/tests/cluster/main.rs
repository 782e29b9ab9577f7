//! Jobs over real links: roles as threads, roles as processes, and launchers.

#![cfg(target_os = "linux")]

mod commands;
mod discovery;
mod failures;
mod full_shard;
mod hosts;
mod launchers;
mod process;
mod shards;
mod suspension;
mod threads;
