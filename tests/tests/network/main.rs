//! Tests of the layer-parallel network, on threads and in a single poll loop.

mod layers;
mod polled;
mod threads;
mod validation;
