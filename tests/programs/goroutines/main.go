// Command goroutines has goroutines that wait for a mutex, and leaks others.
package main

import (
	"fmt"
	"sync"
	"time"
)

var inventory sync.Mutex

//go:noinline
func update() {
	inventory.Lock()
}

//go:noinline
func watch() {
	<-make(chan int)
}

func main() {
	inventory.Lock()
	for count := 0; count < 3; count++ {
		go update()
	}
	fmt.Println("ready")
	for {
		go watch()
		time.Sleep(2 * time.Millisecond)
	}
}
