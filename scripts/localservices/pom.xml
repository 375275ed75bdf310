<?xml version="1.0" encoding="UTF-8"?>
<!-- The jars of a Kafka broker. broker.py passes kafka.version. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>rankwatch</groupId>
  <artifactId>local-kafka</artifactId>
  <version>1</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka_2.13</artifactId>
      <version>${kafka.version}</version>
    </dependency>
    <!-- Kafka declares no logging backend. This version matches its slf4j-api. -->
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
