#!/usr/bin/perl
# Answers each connection to port 7000 with the content of a file.
use IO::Socket::INET;
my $server = IO::Socket::INET->new(LocalPort => 7000, Listen => 8, ReuseAddr => 1) or die $!;
while (my $client = $server->accept) { print $client `cat $ARGV[0]` }
