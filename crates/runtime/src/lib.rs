//! General-purpose building blocks for the server's crates. Nothing here knows about the log, feeds
//! or HTTP.
//!
//! - [`TaskGroup`] runs the threads and tasks that live as long as the process, and reports the
//!   first failure among them.
//! - [`CoalescingQueue`] passes change notifications to one consumer, and merges repeats.
//! - [`TenantSemaphore`] limits a resource for each tenant and for all tenants together.
//! - [`Classify`] lets an error say what its caller should do next. The `web` crate turns that into
//!   an HTTP response without depending on the crate that defines the error.
//! - [`trace`] carries a trace from one process to the next inside a record.
//! - [`Simulator`] and [`PlantedBug`] are for tests: the seeded simulation and the fault campaign.
//!
//! The crate starts no threads or tasks of its own.

mod coalescing_queue;
mod error;
mod planted_bug;
mod simulator;
mod task_group;
mod tenant_semaphore;
pub mod trace;

pub use coalescing_queue::CoalescingQueue;
pub use error::{BoxError, Classify, ErrorClass, root_cause};
pub use planted_bug::PlantedBug;
pub use simulator::{LoopStep, Simulator};
pub use task_group::TaskGroup;
pub use tenant_semaphore::{Reserve, TenantPermit, TenantSemaphore};
