//! Tests of the store that need no privilege.
