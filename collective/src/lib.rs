//! The communicator that a gang's ranks share.
