//! Reads and writes the places that URIs name.

pub mod hadoop_site;
pub mod hdfs;
pub mod tree;
