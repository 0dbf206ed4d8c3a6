//! The builders that families share.

mod attention;
mod feed_forward;
mod net;
mod recurrent;
mod rotary;
mod tokens;

pub(crate) use attention::SelfAttention;
pub(crate) use feed_forward::{Mixture, Mlp};
pub(crate) use net::{Net, select};
