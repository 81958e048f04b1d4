//! What the HTTP routes of both roles share. Every error becomes HTTP here.

mod allowance;
mod body;
mod extract;
mod list;
mod observe;
mod prefer;
mod problem;
mod tokens;

pub use allowance::{Allowance, Portion};
pub use body::{Chunks, Patience};
pub use extract::{Json, NoParameters, Path, Query};
pub use list::{ListParameters, next_link, page_size};
pub use observe::{Caller, observe};
pub use prefer::{PREFERENCE_APPLIED, Prefer};
pub use problem::{Code, ForShard, Problem, ProblemBody};
pub use tokens::{Power, Tokens, bearer};
