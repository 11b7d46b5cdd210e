//! One safe API over every XPMEM variant.
