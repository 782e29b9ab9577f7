//! The state that a worker's job, table and cache handles share.

pub(crate) mod cache_client;
pub(crate) mod cache_plan;
pub(crate) mod shared;
pub(crate) mod state;
