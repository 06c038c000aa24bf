//! A value that one part replaces and others read without a lock.

use std::{ops::Deref, sync::Arc};

use arc_swap::{ArcSwap, Guard};

/// The handle of those who only read.
pub struct Live<T>(Arc<ArcSwap<T>>);

pub struct Publisher<T>(Live<T>);

impl<T> Live<T> {
    /// For a moment's look. Use `load_full` across an `await`.
    pub fn load(&self) -> Guard<Arc<T>> {
        self.0.load()
    }

    pub fn load_full(&self) -> Arc<T> {
        self.0.load_full()
    }
}

impl<T> Publisher<T> {
    pub fn new(value: impl Into<Arc<T>>) -> Self {
        Publisher(Live(Arc::new(ArcSwap::new(value.into()))))
    }

    pub fn live(&self) -> Live<T> {
        self.0.clone()
    }

    pub fn store(&self, value: impl Into<Arc<T>>) {
        self.0.0.store(value.into());
    }
}

impl<T> Clone for Live<T> {
    fn clone(&self) -> Self {
        Live(self.0.clone())
    }
}

impl<T: Default> Default for Publisher<T> {
    fn default() -> Self {
        Publisher::new(T::default())
    }
}

impl<T> Deref for Publisher<T> {
    type Target = Live<T>;

    fn deref(&self) -> &Live<T> {
        &self.0
    }
}
