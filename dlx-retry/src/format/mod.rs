//! What is stored on a broker: names, queues, exchanges and headers. Nothing here does I/O.

pub(crate) mod body;
pub(crate) mod delay;
pub(crate) mod headers;
pub(crate) mod record;
pub(crate) mod schedule;
pub(crate) mod topology;
