//! Tools for testing handlers.
