//! The parts of compiling a plan that do not depend on the hardware.

mod pages;
mod slots;
mod stages;

pub use pages::{PAGE, PageTable, first_seen};
pub use slots::{Slot, Slots};
pub use stages::{Finish, Projection, Stage, Stages, Work};
