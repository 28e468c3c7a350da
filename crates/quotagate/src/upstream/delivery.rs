//! Whether a request may have reached the upstream, which decides whether it keeps its charges.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(super) enum Delivery {
    Local(AtomicBool),
    /// The gate reads it too, if the client hangs up.
    Shared(Arc<AtomicBool>),
}

impl Default for Delivery {
    fn default() -> Self {
        Self::Local(false.into())
    }
}

impl Delivery {
    pub(super) fn is_sent(&self) -> bool {
        self.flag().load(Relaxed)
    }

    pub(super) fn set_sent(&self, is_sent: bool) {
        self.flag().store(is_sent, Relaxed);
    }

    fn flag(&self) -> &AtomicBool {
        match self {
            Self::Local(flag) => flag,
            Self::Shared(flag) => flag,
        }
    }
}
