//! What all peers share on the adapters: pinned buffers, completion queues, receive pools and registrations.

pub mod budget;
pub mod buffers;
pub mod completion_queues;
pub mod domain;
pub mod receive_pool;
pub mod region;
pub mod registration;
pub mod reporting;
pub mod shared_queues;
pub mod work_id;
